"""The library's own exception and warning."""


class BuildError(RuntimeError):
    """A kernel could not be compiled or loaded. The message gives the cause and a remedy."""


class NoCompilerError(BuildError):
    """A kernel is not in the cache, and there is no nvcc that could build it."""


class PerformanceWarning(UserWarning):
    """The result is right, but came by a slower way than it could have."""
