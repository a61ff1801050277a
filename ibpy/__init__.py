"""RDMA for Python, from the verbs up to a working IP link.

The names of `ibpy.verbs` are all here too. They load on first use, so that importing a part of
ibpy, such as its pytest plugin, costs next to nothing.
"""

TYPE_CHECKING = False  # importing typing would cost more than all the rest
if TYPE_CHECKING:
    from ibpy.verbs import *  # noqa: F403
else:
    _PACKAGES = (
        "bench",
        "cm",
        "completion",
        "ipoib",
        "lab",
        "mad",
        "sa",
        "testing",
        "transfer",
        "verbs",
    )

    def __getattr__(name):
        from importlib import import_module

        if name in _PACKAGES:
            return import_module(f"ibpy.{name}")
        if name == "__all__" or not name.startswith("_"):
            verbs = import_module("ibpy.verbs")
            globals().update({n: getattr(verbs, n) for n in ("__all__", *verbs.__all__)})
        if name not in globals():
            raise AttributeError(f"module 'ibpy' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return __getattr__("__all__")
