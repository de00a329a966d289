"""The former name of `seglab.checkpoint.trust.validate_contents`."""

from seglab.checkpoint.trust import validate_contents as check_form

__all__ = ["check_form"]
