"""The former name of `seglab.checkpoint.trust.validate_untrusted`."""

from seglab.checkpoint.trust import validate_untrusted as vetted

__all__ = ["vetted"]
