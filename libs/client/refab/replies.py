"""The models of the gateway's replies, under the import path that the manual gives for them."""

from refab_common.contracts.api.replies import *  # noqa: F403
