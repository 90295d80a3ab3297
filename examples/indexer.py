"""The indexer of DeepSeek's sparse attention: store keys, score them, and take the top k.

    python examples/indexer.py

It reads two prompts and then decodes a token for each. Every query is made to resemble one earlier
key, which the indexer should find.
"""

import torch

import fp8kit

HEADS, DEPTH, PAGE_SIZE = 64, 128, 64


class Indexer:
    def __init__(self, sequences, max_length, top_k, device):
        self.max_length, self.top_k = max_length, top_k
        self.dtype = fp8kit.fp8_dtype(device)
        pages = sequences * -(-max_length // PAGE_SIZE)
        self.cache = torch.zeros(pages, PAGE_SIZE, 1, DEPTH + 4, dtype=torch.uint8, device=device)
        # A server hands out pages as they fall free, so they are in no order.
        self.table = torch.randperm(pages, dtype=torch.int32, device=device).view(sequences, -1)
        self.lengths = torch.zeros(sequences, dtype=torch.int32, device=device)

    def read_prompt(self, sequence, queries, keys, weights):
        """For each token, the earlier ones that it should attend to."""
        positions = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
        self._store(keys, sequence, positions)
        self.lengths[sequence] = len(keys)
        q, weights = self._quantize(queries, weights)
        k = fp8kit.quantize(keys, self.dtype)
        return self._top(fp8kit.mqa_logits(q, k, weights, 0 * positions, positions + 1))

    def decode(self, queries, keys, weights):
        """The same for one new token of every sequence."""
        self._store(keys, torch.arange(len(keys), device=keys.device), self.lengths)
        self.lengths += 1
        q, weights = self._quantize(queries, weights)
        logits = fp8kit.paged_mqa_logits(
            q[:, None], self.cache, weights, self.lengths, self.table, self.max_length
        )
        return self._top(logits)

    def _store(self, keys, sequences, positions):
        slots = self.table[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        fp8kit.store_paged_keys(keys, self.cache, slots, self.dtype)

    def _quantize(self, queries, weights):
        """A positive scale passes through the ReLU, so each head's goes into its weight."""
        q = fp8kit.quantize(queries, self.dtype)
        return q.data, weights * q.scale[..., 0]

    def _top(self, logits):
        """-1 pads the rows of queries that see fewer than `top_k` keys."""
        scores, positions = logits.topk(min(self.top_k, logits.shape[1]))
        return positions.masked_fill(scores == -torch.inf, -1)


def tokens_seeking(wanted_keys):
    """Queries that resemble these keys, and their heads' weights."""
    noise = torch.randn(len(wanted_keys), HEADS, DEPTH, device=wanted_keys.device)
    return wanted_keys[:, None] + 2 * noise, torch.rand_like(noise[..., 0])


def main(device, prompt_lengths=(300, 77)):
    torch.manual_seed(0)
    indexer = Indexer(len(prompt_lengths), max_length=512, top_k=8, device=device)
    sought = []
    for sequence, length in enumerate(prompt_lengths):
        keys = torch.randn(length, DEPTH, device=device)
        wanted = torch.arange(length, device=device) // 2
        queries, weights = tokens_seeking(keys[wanted])
        found = indexer.read_prompt(sequence, queries, keys, weights)[:, 0] == wanted
        print(f"prompt {sequence}: {int(found.sum())} of {length} queries rank their key first")
        sought.append(keys[length // 3])

    queries, weights = tokens_seeking(torch.stack(sought))
    chosen = indexer.decode(queries, torch.randn(len(sought), DEPTH, device=device), weights)
    for length, positions in zip(prompt_lengths, chosen.tolist(), strict=True):
        print(f"token {length} seeks {length // 3} and attends to {positions}")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
