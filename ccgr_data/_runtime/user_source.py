"""Now part of `user_code`."""

from ccgr_data._runtime.user_code import files_to_keep

__all__ = ["files_to_keep"]
