"""Describes an update of a job: new values for some of the fields of its spec."""

from typing import TYPE_CHECKING, Any, Self

from pydantic import SerializerFunctionWrapHandler, create_model, model_serializer

from refab_common.contracts.base import UserModel
from refab_common.contracts.jobs.spec import JobSpec
from refab_common.errors import BadInput
from refab_common.job_options.updatable import UPDATABLE_FIELDS
from refab_common.validation import checked

if TYPE_CHECKING:
    _UpdatableFields = UserModel
else:
    _UpdatableFields = create_model(
        "_UpdatableFields",
        __base__=UserModel,
        **{name: (JobSpec.model_fields[name].annotation, JobSpec.model_fields[name]) for name in UPDATABLE_FIELDS},
    )


class SpecChanges(_UpdatableFields):
    """New values for fields of a job's spec. A field that is left out stays as it is, and null removes a limit."""

    # With a return type, pydantic would describe that type in the JSON schema, and not the model's fields.
    @model_serializer(mode="wrap")
    def _only_given_fields(self, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        # A spec leaves out some fields while they are null or false. Here that value means a reset, so it is kept.
        serialized = serialize(self)
        return {name: serialized.get(name, value) for name, value in self.values.items()}

    @classmethod
    def all_of(cls, spec: JobSpec) -> Self:
        """The values that the spec has for all the fields that an update can change."""
        return cls.model_construct(**{name: getattr(spec, name) for name in UPDATABLE_FIELDS})

    @property
    def values(self) -> dict[str, Any]:
        """The fields that were given."""
        return {name: getattr(self, name) for name in UPDATABLE_FIELDS if name in self.model_fields_set}

    def __bool__(self) -> bool:
        return bool(self.model_fields_set)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SpecChanges) and self.values == other.values

    def __or__(self, later: Self) -> Self:
        """Both sets of changes. Where they have the same field, the later one counts."""
        return self.model_construct(**self.values | later.values)

    def only(self, *names: str) -> Self:
        return self.model_construct(**{name: value for name, value in self.values.items() if name in names})

    def without(self, *names: str) -> Self:
        return self.model_construct(**{name: value for name, value in self.values.items() if name not in names})

    def applied_to(self, spec: JobSpec) -> JobSpec:
        """Returns the changed spec. `check_changed_spec` says whether that is a valid one."""
        return spec.model_copy(update=self.values) if self else spec


NO_CHANGES = SpecChanges.model_construct()


def check_changed_spec(submitted: JobSpec, changed: JobSpec) -> None:
    """Raises BadInput if the new values do not go with the rest of the spec."""
    checked(JobSpec, **dict(changed))
    if changed.has_sandbox != submitted.has_sandbox:
        raise BadInput("changing the disk would add or remove the job's sandbox; submit the job again for that")
