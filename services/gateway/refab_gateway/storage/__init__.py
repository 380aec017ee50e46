"""The gateway's database of users, tokens and hosts, and the import of the JSON files that used to hold them."""
