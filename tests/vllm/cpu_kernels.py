"""PyTorch versions of the CPU kernels that PyPI's build of vLLM lacks, for greedy decoding.

They keep the engine's books and compute attention. None takes part in a linear or MoE layer.
"""

from itertools import pairwise

import torch
from vllm import _cpu_ops
from vllm.model_executor.models import registry
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform


def install():
    # On x86 vLLM insists on a CPU build of Triton, and elsewhere it calls the kernels below.
    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    torch.ops._C.init_cpu_memory_env = lambda _: None
    # It would start an interpreter, and import itself again, to look at each model's class.
    registry._run_in_subprocess = lambda function: function()
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.gumbel_sample_cpu = lambda logits, *_: logits.argmax(-1)
    for kernel in (
        gather_block_table_cpu,
        compute_slot_mapping_cpu,
        prepare_prefill_inputs_cpu,
        prepare_pos_seq_lens_cpu,
        combine_sampled_and_draft_tokens_cpu,
        post_update_cpu,
        cpu_attn_reshape_and_cache,
        cpu_attention_with_kv_cache,
    ):
        setattr(_cpu_ops, kernel.__name__, kernel)


def batch(requests, starts):
    """For each place in the batch: its number, its request, and where its tokens lie."""
    spans = (slice(*ends) for ends in pairwise(starts.tolist()))
    return zip(range(len(requests)), requests.tolist(), spans, strict=False)


def gather_block_table_cpu(tables, out, requests, *_):
    out[: len(requests)] = tables[requests.long()]


def compute_slot_mapping_cpu(tables, slots, requests, starts, positions, page, _, no_slot):
    slots.fill_(no_slot)
    for _, request, span in batch(requests, starts):
        slots[span] = tables[request, positions[span] // page] * page + positions[span] % page


def prepare_prefill_inputs_cpu(inputs, _, requests, starts, tokens, prompt_lengths, done):
    for _, request, span in batch(requests, starts):
        if done[request] < prompt_lengths[request]:
            inputs[span] = tokens[request, done[request] :][: span.stop - span.start]


def prepare_pos_seq_lens_cpu(requests, starts, done, positions, lengths):
    lengths.zero_()
    for place, request, span in batch(requests, starts):
        lengths[place] = done[request] + span.stop - span.start
        positions[span] = torch.arange(done[request], lengths[place])


def combine_sampled_and_draft_tokens_cpu(inputs, requests, last, starts, lengths, prompts, *_):
    for place, request, span in batch(requests, starts):
        if lengths[place] > prompts[request]:
            inputs[span.stop - 1] = int(last[request])
    return starts[1 : len(requests) + 1].long() - 1


def post_update_cpu(requests, done, last, _, sampled, counts, __, starts, tokens, lengths):
    for place, request, span in batch(requests, starts):
        done[request] += span.stop - span.start
        if counts[place]:
            last[request] = tokens[request, lengths[request]] = int(sampled[place, 0])
            lengths[request] += 1


def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    page = key_cache.shape[2]
    for cache, new in ((key_cache, keys), (value_cache, values)):
        cache[slots // page, :, slots % page] = new


def cpu_attention_with_kv_cache(
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    block_table,
    s_aux=None,
    alibi_slopes=None,
    **_,
):
    for place, _, span in batch(seq_lens, query_start_loc):
        length = int(seq_lens[place])
        pages = block_table[place, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[pages].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        visible = torch.ones(length, length, dtype=torch.bool).tril()[span.start - span.stop :]
        if alibi_slopes is not None:
            visible = visible.float().log() + alibi_slopes[:, None, None] * torch.arange(length)
        if s_aux is not None:  # a sink is a key with a fixed score and no value
            keys, values = (torch.nn.functional.pad(each, (0, 0, 0, 1)) for each in (keys, values))
            scores = visible.float().log().expand(len(s_aux), -1, -1)
            visible = torch.cat(
                [scores, s_aux.float()[:, None, None].expand(-1, len(visible), 1)], 2
            )
        output[span] = torch.nn.functional.scaled_dot_product_attention(
            query[span].transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)
