"""The exception that ends a check."""


class Unsupported(BaseException):
    """Why a module is left as it is. The message completes the sentence "It ...".

    It passes through the module's own code, where `except Exception` must not catch it.
    """
