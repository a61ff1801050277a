"""On PYTHONPATH, this makes Python import the sanitized extensions that lie beside it."""

import importlib.util
import os
import sys
from pathlib import Path


class SanitizedFirst:
    @staticmethod
    def find_spec(name, path=None, target=None):
        library = Path(__file__).with_name(f"{name}.so")
        return importlib.util.spec_from_file_location(name, library) if library.exists() else None


sys.meta_path.insert(0, SanitizedFirst)
del os.environ["LD_PRELOAD"], os.environ["PYTHONPATH"]  # ping and the like run as they are
