"""`vllm serve --quantization fp8kit`, through OpenAI's client over loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import tokenizers
import torch
import transformers
from stored import CONVENTIONS
from test_engine import PROMPT, SIZES, tiny_moe
from twins import Twin

PATIENCE_SECONDS = 300
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 4}


def words(tokens):
    return " ".join(f"w{each}" for each in tokens)


def save_tokenizer(folder):
    vocabulary = {words([each]): each for each in range(SIZES["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}w1 {{ message.content }} w2{% endfor %}"
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    wrapped.chat_template = template
    wrapped.save_pretrained(folder)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(server, client, log):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            return client.models.list()
        except openai.APIConnectionError:
            time.sleep(0.2)
    pytest.fail(f"The server did not start:\n{log.read_text()}")


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    """A client, and the twin of the model that the server has quantised on load."""
    folder, port = tmp_path_factory.mktemp("served"), free_port()
    twin = Twin(tiny_moe(), folder, CONVENTIONS["16 bits"], "_proj$")
    save_tokenizer(folder)
    command = [
        sys.executable, Path(__file__).with_name("serve.py"), "serve", folder,
        "--quantization", "fp8kit", "--host", "127.0.0.1", "--port", str(port),
        "--served-model-name", "tiny", "--dtype", "float32", "--enforce-eager",
        "--max-model-len", "64", "--kv-cache-memory-bytes", str(2**24),
        "--compilation-config", '{"custom_ops": ["none"]}',
    ]  # fmt: skip
    client = openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0, timeout=60,
        http_client=openai.DefaultHttpxClient(trust_env=False),  # which would name a proxy
    )  # fmt: skip
    with client, (log := folder / "log").open("w") as output:
        server = subprocess.Popen(
            command, stdout=output, stderr=output, start_new_session=True,
            env=os.environ | {"TORCHDYNAMO_DISABLE": "1"},  # it would compile its sampler
        )  # fmt: skip
        try:
            wait_for(server, client, log)
            yield client, twin
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def continuation(twin, prompt):
    """The greedy tokens, and their log probabilities."""
    tokens, chances = list(prompt), []
    for _ in range(GREEDY["max_tokens"]):
        chance, token = twin.logits(tokens)[-1].log_softmax(0).max(0)
        tokens.append(int(token))
        chances.append(chance)
    return words(tokens[len(prompt) :]), torch.stack(chances)


def test_requests_at_once_each_get_their_own_answer(serving):
    client, twin = serving
    prompts = [PROMPT, PROMPT[:2], PROMPT[::-1]]

    def complete(prompt):
        return client.completions.create(prompt=words(prompt), logprobs=0, **GREEDY).choices[0]

    with ThreadPoolExecutor() as threads:
        choices = list(threads.map(complete, prompts))
    for prompt, choice in zip(prompts, choices, strict=True):
        text, chances = continuation(twin, prompt)
        assert choice.text.strip() == text
        found = torch.tensor(choice.logprobs.token_logprobs)
        torch.testing.assert_close(found, chances, rtol=0, atol=1e-4)


def test_a_chat_is_streamed(serving):
    client, twin = serving
    messages = [{"role": "user", "content": words(PROMPT)}]
    chunks = client.chat.completions.create(messages=messages, stream=True, **GREEDY)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text.strip() == continuation(twin, [1, *PROMPT, 2])[0]
