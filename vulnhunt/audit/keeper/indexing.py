"""The keeper's part in the index of findings."""

from typing import assert_never

from actors import Letter
from vulnhunt.audit.index_messages import AddRun, Announce, Decide, IndexRequest, ListTargets, MoveDelivery, NameHooks
from vulnhunt.audit.offloading import Offload
from vulnhunt.audit.postings import KeeperMessage
from vulnhunt.store.interface import RowWriter


async def handle(
    letter: Letter[KeeperMessage], message: IndexRequest, rows: RowWriter, storing: Offload, now: str
) -> None:
    match message:
        case AddRun():
            await storing(rows.index.add, message.status, message.run, now)
            letter.reply(message).answer(None)
        case Decide():
            letter.reply(message).answer(await storing(rows.index.decide, message.decided, message.expired, now))
        case ListTargets():
            await storing(rows.index.list_targets, message.user, message.name, message.repos, now)
            letter.reply(message).answer(None)
        case NameHooks():
            await storing(rows.index.name_hooks, message.names, now, message.forget_before)
            letter.reply(message).answer(None)
        case Announce():
            await storing(rows.index.announce, message.event, now)
            letter.reply(message).answer(None)
        case MoveDelivery():
            letter.reply(message).answer(await storing(rows.index.move_delivery, message.delivery, message.to))
        case _:
            assert_never(message)
