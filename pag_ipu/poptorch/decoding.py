"""Beam search over the label sequences of a CTC model (Hannun et al., 2014), as a loop over time."""

from __future__ import annotations

import torch

from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.ops import for_loop

# The log probability of what cannot happen. It is finite, so that no difference is NaN.
_NEVER = -1e30


def ctc_beam_search_decoder(
    probs: torch.Tensor, lengths: torch.Tensor, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> list[torch.Tensor]:
    """The likeliest label sequences for log probabilities of shape [time, batch, classes].

    It gives their log probabilities and lengths, of shape [batch, top_paths], and their labels, of shape
    [batch, top_paths, time], padded with `blank`.
    """
    if probs.ndim != 3 or lengths.shape != probs.shape[1:2] or not 1 <= top_paths <= beam_width:
        raise Error(
            "ctc_beam_search_decoder needs probs of shape [time, batch, classes], a length for each of the batch, and "
            f"1 <= top_paths <= beam_width; it got {tuple(probs.shape)}, {tuple(lengths.shape)}, {top_paths} and "
            f"{beam_width}"
        )
    steps, batch, classes = probs.shape
    labels, places, beams = torch.arange(classes), torch.arange(steps), torch.arange(beam_width)

    def advance(time: torch.Tensor, *beam: torch.Tensor) -> list[torch.Tensor]:
        # For each prefix: its labels, their number, its last, and its probability with and without a closing blank.
        paths, sizes, last, closed, open_ = beam
        now = probs.index_select(0, time.reshape(1))[0].float().clamp(min=_NEVER)
        either, is_last = torch.logaddexp(closed, open_), last[..., None] == labels
        grown = torch.where(is_last, closed[..., None], either[..., None]) + now[:, None]
        grown = grown.masked_fill(labels == blank, _NEVER)

        # A prefix that grows into another of the beam is added to that one.
        stems = paths.masked_fill(places == sizes[..., None] - 1, blank)
        is_child = (stems[:, :, None] == paths[:, None]).all(3) & ((sizes > 0) & (either > _NEVER / 2))[..., None]
        arriving = grown.transpose(1, 2).gather(1, last[..., None].expand(-1, -1, beam_width))
        stays_open = torch.logaddexp(open_ + now.gather(1, last), arriving.masked_fill(~is_child, _NEVER).logsumexp(2))
        stays_closed = either + now[:, blank, None]
        grown = grown.masked_fill(is_child.transpose(1, 2).float() @ is_last.float() > 0, _NEVER)

        scores, chosen = torch.cat([torch.logaddexp(stays_closed, stays_open), grown.flatten(1)], 1).topk(beam_width)
        grows = chosen >= beam_width
        source = torch.where(grows, (chosen - beam_width) // classes, chosen)
        label, size = (
            torch.where(grows, (chosen - beam_width) % classes, last.gather(1, source)),
            sizes.gather(1, source),
        )
        kept = paths.gather(1, source[..., None].expand(-1, -1, steps))
        new = (
            torch.where(grows[..., None] & (places == size[..., None]), label[..., None], kept),
            size + grows,
            label,
            stays_closed.gather(1, source).masked_fill(grows, _NEVER).clamp(min=_NEVER),
            torch.where(grows, scores, stays_open.gather(1, source)).clamp(min=_NEVER),
        )
        going = time < lengths
        return [time + 1, *[torch.where(going.reshape(-1, *[1] * (x.ndim - 1)), x, old) for x, old in zip(new, beam)]]

    never = torch.full((batch, beam_width), _NEVER)
    empty = [
        torch.full((batch, beam_width, steps), blank),
        torch.zeros_like(never).long(),
        torch.full(never.shape, blank),
    ]
    start = [torch.tensor(0), *empty, never.masked_fill(beams == 0, 0), never]
    _, paths, sizes, _, closed, open_ = for_loop(steps, advance, start)
    scores = torch.logaddexp(closed, open_)[:, :top_paths].detach()
    return [scores.to(probs.dtype), sizes[:, :top_paths].int(), paths[:, :top_paths].int()]
