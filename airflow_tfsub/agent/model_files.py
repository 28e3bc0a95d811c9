"""A replica's own copies of versions: TensorFlow Serving reads only local disk, and the repository may drop one."""

from __future__ import annotations

import os
import shutil

from .files import FileStore
from .node import Node
from .plan import ENTRY_POINT, Desired, Folder, Plan, Target
from .server import Refused
from .store import unique
from .tf_serving import CONFIG_FILE, write_config


class ModelFiles:
    def __init__(self, node: Node, root: str, model: str) -> None:
        self.root = root
        self._node, self._versions = node, os.path.join(root, model)

    def fetch(self, target: Target) -> str:
        folder, store = os.path.join(self._versions, str(target.version)), self._node.store(target.uri)
        if os.path.exists(folder):
            return folder
        draft, files = os.path.join(self._versions, f".{unique()}"), list(store.walk(target.uri))
        if not files:
            raise Refused(f"Version {target.version} is no longer in {target.uri}.")
        try:
            store.download_tree(target.uri, draft, files)
            FileStore().rename(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return folder

    def keep_only(self, *targets: Target | None) -> None:
        kept = {str(target.version) for target in targets if target and target.uri}
        for name in set(os.listdir(self._versions)) - kept if kept else ():
            shutil.rmtree(os.path.join(self._versions, name), ignore_errors=True)


def set_up_beside(node: Node, plan: Plan) -> None:
    """What a server in another container must find as it starts."""
    assert plan.server is not None
    assert node.models is not None
    if plan.server.kind == ENTRY_POINT:
        folder = Folder(node.store(plan.folder), plan.folder)
        desired = Desired.from_json(folder.store.read_json(folder.desired))
        ModelFiles(node, node.models, plan.server.model).fetch(desired.target)
    elif not os.path.exists(os.path.join(node.models, CONFIG_FILE)):
        write_config(node.models, {})
