from picp_fast._utils.private import has_global_hooks, has_hooks

__all__ = ["has_global_hooks", "has_hooks"]
