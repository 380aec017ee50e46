"""Declares the accelerator's settings, which are read from REFAB_* variables."""

from pydantic import Field

from refab_common.contracts.base import Duration, Model


class AcceleratorSettings(Model):
    """The settings of the planner, the quarantine and the catalogue."""

    drain_after: Duration = Field(default=10.0, gt=0)
    """How long, besides a few load times, a job waits before a busy region is drained for it."""
    load_ahead: bool = True
    """Whether idle regions are loaded for recent demand, when no job waits for them yet."""
    quarantine_time: Duration = Field(default=300.0, gt=0)
    """How long a first quarantine lasts. Each further one in a row lasts twice as long."""
    own_image_expiry: Duration = Field(default=7 * 86_400.0, gt=0)
    """How long a user's own image is kept without use."""
