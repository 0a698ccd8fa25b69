"""These need the extra `export`, and so run under scripts/test-export."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("transformers") else ["test_*.py"]
