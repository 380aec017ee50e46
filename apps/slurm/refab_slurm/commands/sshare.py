"""`sshare`, with which tools list a user's accounts. Refab has no shares to show."""

from refab_slurm.commands.sacctmgr import Association, own_associations
from refab_slurm.formats.reports import ReportField, choose_fields, print_report
from refab_slurm.gateway import Gateway
from refab_slurm.options import OptionParser

HELP = """
Usage: sshare [-U] [-n] [-p|-P] [-A ACCOUNTS] [-o FIELDS]
Lists the accounts that you may use. The columns about shares and usage stay empty.
"""
PARSER = OptionParser(
    "A|accounts= a|all o|format= n|noheader|h p|parsable P|parsable2 u|users= U|Users M|clusters=", HELP
)
FIELDS: list[ReportField[Association]] = [
    ReportField("Account", -20, lambda row: row.account),
    ReportField("User", 10, lambda row: row.user),
    ReportField("RawShares", 10, lambda _: ""),
    ReportField("NormShares", 11, lambda _: ""),
    ReportField("RawUsage", 11, lambda _: ""),
    ReportField("EffectvUsage", 13, lambda _: ""),
    ReportField("FairShare", 10, lambda _: ""),
]


def run(arguments: list[str]) -> int:
    line = PARSER.parse(arguments)
    fields = choose_fields(line.items_of("format"), FIELDS) or FIELDS
    print_report(fields, own_associations(Gateway(), line.items_of("users"), line.items_of("accounts")), line.options)
    return 0
