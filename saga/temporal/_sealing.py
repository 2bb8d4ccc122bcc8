"""Encrypts our messages with the journal's codec, since Temporal's history keeps them. It leaves other payloads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter, PayloadCodec, SerializationContext, WithSerializationContext

from ..effects.outcomes import SagaError
from ..stores.codec import Codec
from ._wire import PLAIN, SEALED


def sealed(codec: Codec, converter: DataConverter | None) -> DataConverter:
    converter = converter or DataConverter.default
    if isinstance(converter.payload_codec, _Sealing):
        return converter
    return replace(converter, payload_codec=_Sealing(codec, converter.payload_codec))


@dataclass(frozen=True, repr=False)
class _Sealing(PayloadCodec, WithSerializationContext):
    codec: Codec
    theirs: PayloadCodec | None  # the application's own, which goes around ours

    def with_context(self, context: SerializationContext) -> Self:
        if isinstance(self.theirs, WithSerializationContext):
            return replace(self, theirs=self.theirs.with_context(context))
        return self

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        ours = [_turn(payload, PLAIN, self.codec.encrypt, SEALED) for payload in payloads]
        return await self.theirs.encode(ours) if self.theirs else ours

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        ours = await self.theirs.decode(payloads) if self.theirs else payloads
        return [_turn(payload, SEALED, self.codec.decrypt, PLAIN) for payload in ours]


def _turn(payload: Payload, old: bytes, change: Callable[[bytes], bytes], new: bytes) -> Payload:
    if not payload.data.startswith(old):
        return payload
    try:
        return Payload(metadata=payload.metadata, data=new + change(payload.data.removeprefix(old)))
    except Exception as error:  # its words may hold a key or a payload
        raise SagaError(
            f"the codec failed with {type(error).__name__} on a saga's message. Give every worker the same keys"
        ) from None
