from tests.cli_support import working_directory  # noqa: F401
