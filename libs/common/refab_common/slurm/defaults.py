"""The names that Slurm's users see until an operator sets others. Slurm's commands import them without pydantic."""

DEFAULT_PARTITION = "main"
DEFAULT_QOS = "normal"
