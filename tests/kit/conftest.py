from tests.cli.conftest import saga_command  # noqa: F401
from tests.ready_made.services import aws_environment, localstripe_url, moto_url  # noqa: F401
