"""What `ibpy conformance` does: it runs the suite on a device and on its profile, and reports."""
