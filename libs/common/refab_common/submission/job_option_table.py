"""The table of all job options, from which the command, the client and the YAML readers are built."""

from typing import Any, NamedTuple

from refab_common.contracts.jobs import JobSpec
from refab_common.job_options.declaration import INTERFACES, Declaration, Interface
from refab_common.job_options.value_types import PATH, TEXT, VARIABLES


class JobOption(NamedTuple):
    """An option's declaration, together with what its field says about it."""

    keyword: str
    declared: Declaration
    field: str | None = None
    """The field of `JobSpec`. It is None for an option that is sent beside the spec."""
    python_type: Any = None
    default: object = None
    """The field's default, or None if it has none that can be written down."""

    @property
    def flag(self) -> str:
        return ("--no-" if self.default is True else "--") + self.keyword.replace("_", "-")

    @property
    def metavar(self) -> str | None:
        return self.declared.metavar or self.declared.value.metavar

    @property
    def default_text(self) -> str | None:
        """The default as the help shows it. It is None for a flag without a value, and for an empty default."""
        if self.declared.default_text or self.default in (None, ()) or isinstance(self.default, bool):
            return self.declared.default_text
        return self.declared.value.format(self.default)


# These are not fields of the spec, but are sent beside it.
# The gateway looks up the image and the namespace, and keeps the environment private.
_BESIDE_THE_SPEC = {
    "image": Declaration(PATH, "Ask for a whole FPGA region with this image, or with your own file.", "NAME_OR_FILE"),
    "namespace": Declaration(
        TEXT, "Use this namespace's quota and policy.", "NAME", default_text="REFAB_NAMESPACE, or your first one"
    ),
    "env": Declaration(VARIABLES, "Set a variable in the job's environment."),
    "export": Declaration(TEXT, "Choose whether the job gets your environment.", "all|none", default_text="all"),
}

# This is the order of the help, which keeps related options together. An option that is not listed comes last.
_ORDER = """
    cpus memory on_memory_overuse on_cpu_overuse cpu_burst gpus gpu_memory gpu_model function image device_type array
    after gang
    require prefer tolerate attach spread namespace time estimate retries priority name env export folder stdin stdout
    stderr append retry_output delete_logs_on_success hold rerun sandbox disk input output new_files deliver checkpoint
    checkpoint_signal checkpoint_exit_code credential local conda container
""".split()  # noqa: SIM905


def _collect() -> dict[str, JobOption]:
    found = [JobOption(keyword, declared) for keyword, declared in _BESIDE_THE_SPEC.items()]
    for name, field in JobSpec.model_fields.items():
        declared = field.json_schema_extra
        if isinstance(declared, Declaration) and declared.not_in != INTERFACES:
            default = None if field.is_required() or field.default_factory else field.default
            python_type = declared.value.python_type or field.annotation
            found.append(JobOption(declared.keyword or name, declared, name, python_type, default))
    found.sort(key=lambda option: _ORDER.index(option.keyword) if option.keyword in _ORDER else len(_ORDER))
    return {option.keyword: option for option in found}


JOB_OPTIONS = _collect()
"""Every job option by its keyword, in the order of the help."""


def options_in(interface: Interface) -> list[JobOption]:
    return [option for option in JOB_OPTIONS.values() if interface not in option.declared.not_in]
