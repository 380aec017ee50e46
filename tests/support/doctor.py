"""Runs `refab doctor`, and sorts what it says."""

import json


class Diagnosis:
    def __init__(self, findings):
        self.findings = findings
        self.troubles = {one["check"]: one["message"] for one in findings if one["level"] != "ok"}

    def __repr__(self):
        return "\n".join(" ".join(map(str, one.values())) for one in self.findings)

    def ok(self, check):
        return self._said(check, "ok")

    def warning(self, check):
        return self._said(check, "warning")

    def broken(self, check):
        return self._said(check, "broken")

    def _said(self, check, level):
        return "\n".join(one["message"] for one in self.findings if (one["check"], one["level"]) == (check, level))


def diagnose(where, **variables):
    """`where` is a local cluster or a Compose project."""
    usual, where.env = where.env, where.env | variables
    try:
        done = where.refab("doctor", "--json", check=False)
    finally:
        where.env = usual
    assert done.stdout, done.stderr
    findings = json.loads(done.stdout)["findings"]
    assert done.returncode == any(one["level"] == "broken" for one in findings)
    assert all(one["advice"] for one in findings if one["level"] != "ok")
    return Diagnosis(findings)
