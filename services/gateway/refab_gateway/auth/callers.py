"""Who sent a request, and what that allows beyond the route itself."""

from dataclasses import dataclass
from typing import Any, Protocol

from starlette.requests import Request

from refab_common.contracts.api.accounts import Role, Token, User
from refab_common.contracts.jobs import Job
from refab_common.errors import BadInput, Forbidden

CALLER = "refab.caller"
"""Its key in a request's scope."""


class Work(Protocol):
    """A job or a workflow."""

    @property
    def id(self) -> str: ...

    @property
    def owner(self) -> str: ...

    @property
    def namespace(self) -> str: ...


@dataclass(frozen=True, slots=True)
class Caller:
    user: User
    token: Token | None = None

    @property
    def name(self) -> str:
        return self.user.name

    @property
    def role(self) -> Role:
        return self.user.role

    @property
    def unix_user(self) -> str | None:
        return self.user.unix_user

    @property
    def is_operator(self) -> bool:
        return self.user.role == "operator"

    def may_read(self, work: Work) -> bool:
        return self.is_operator or work.owner == self.name or work.namespace in self.user.namespaces

    def check_reading(self, work: Work) -> None:
        if not self.may_read(work):
            raise Forbidden(
                f"job {work.id} is in the namespace {work.namespace}, and {self.name} is not; an operator can add you"
            )

    def check_changing(self, work: Work) -> None:
        if not self.is_operator and work.owner != self.name:
            raise Forbidden(f"job {work.id} belongs to {work.owner}; only they or an operator may change it")

    def check_rescuing(self, job: Job) -> None:
        self.check_changing(job)
        self.check_submitting(job.namespace)
        if not self.is_operator and job.unix_user != self.unix_user:
            raise Forbidden(f"job {job.id} runs as another Unix user than {self.name} now has; submit it anew")

    def stamp(self, submission: dict[str, Any]) -> dict[str, Any]:
        """The fields that say whose it is, and where it goes."""
        if forged := {"owner", "unix_user"} & submission.keys():
            raise BadInput(f"a job's {min(forged)} comes from the token; leave it out")
        return {"owner": self.name, "unix_user": self.unix_user, "namespace": self.namespace_of(submission)}

    def namespace_of(self, submission: dict[str, Any]) -> Any:
        if (namespace := submission.get("namespace")) is None:
            return self.user.namespaces[0]
        self.check_submitting(namespace)
        return namespace

    def check_submitting(self, namespace: str) -> None:
        if not self.is_operator and namespace not in self.user.namespaces:
            raise Forbidden(
                f"{self.name} may submit to {', '.join(self.user.namespaces)}, and not to {namespace}; "
                "choose one with --namespace, or ask an operator to add you"
            )


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope[CALLER]
    return caller
