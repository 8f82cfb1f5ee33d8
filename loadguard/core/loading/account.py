"""The account of one load: where each saved key went, and which weights no key filled."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary


class Account(NamedTuple):
    renamed: Mapping[str, str]  # key -> tensor, for the keys that went to a tensor of another name
    unused: tuple[str, ...]  # the keys that reached no tensor
    drawn: tuple[str, ...]  # the parameters that no key filled, and that were initialised afresh
    new_head: tuple[str, ...]  # those of `drawn` that are outside the model's body, or its pooler


_accounts = WeakIdKeyDictionary()  # not on the model, so that its pickle has nothing of ours


def keep(model: nn.Module, account: Account) -> None:
    _accounts[model] = account


def account_of(model: nn.Module) -> Account | None:
    """That of the `from_pretrained` or `from_single_file` that returned `model`."""
    return _accounts.get(model)
