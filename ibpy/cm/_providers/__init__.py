"""The providers, in the order in which "auto" tries them. Nothing else in `cm` names one."""

from ibpy._errors import InvalidArgument
from ibpy._text import quoted
from ibpy.cm._provider import Provider
from ibpy.cm._providers.rdmacm import RdmaCmProvider
from ibpy.cm._providers.socket.provider import SocketProvider

PROVIDERS: dict[str, Provider] = {each.name: each for each in (RdmaCmProvider(), SocketProvider())}


def providers_for(choice: str, *, has_secret: bool) -> list[Provider]:
    if choice == "auto":
        return list(PROVIDERS.values())
    if not isinstance(choice, str) or choice not in PROVIDERS:
        *others, last = "auto", *PROVIDERS
        raise InvalidArgument(
            f"provider must be {', '.join(others)} or {last}, not {quoted(choice)}"
        )
    if has_secret and not PROVIDERS[choice].checks_secret:
        title = PROVIDERS[choice].title
        raise InvalidArgument(f'{title} cannot check a secret; use provider="socket" or "auto"')
    return [PROVIDERS[choice]]
