"""The conformance suite. It is installed, so that `ibpy conformance` can run it on any host."""
