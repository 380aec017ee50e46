from refab_cli.main import main

main()
