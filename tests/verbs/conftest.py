from tests.links import link, rc, uc, ud  # noqa: F401
