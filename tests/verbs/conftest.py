from ibpy._conformance.links import link, rc, uc, ud  # noqa: F401
