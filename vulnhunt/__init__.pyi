from sandbox.interface import SandboxError as SandboxError
from vulnhunt.errors import InputError as InputError
from vulnhunt.formats.run import Triage as Triage
from vulnhunt.service.client import Client as Client
from vulnhunt.service.interface import fetch as fetch
from vulnhunt.service.orders import Order as Order
from vulnhunt.service.protocol import Busy as Busy
from vulnhunt.service.protocol import Conflict as Conflict
from vulnhunt.service.protocol import Decision as Decision
from vulnhunt.service.protocol import DiskFull as DiskFull
from vulnhunt.service.protocol import Forbidden as Forbidden
from vulnhunt.service.protocol import Health as Health
from vulnhunt.service.protocol import NotFound as NotFound
from vulnhunt.service.protocol import ServiceError as ServiceError
from vulnhunt.service.protocol import Unreachable as Unreachable
from vulnhunt.store.rows import News as News
from vulnhunt.store.rows import Status as Status

__version__: str
