"""Answers a prompt one token at a time, for as long as its client listens."""

import json

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import triton_python_backend_utils as pb_utils

DEFAULT_MAX_TOKENS = 128
UNFINISHED_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class TritonPythonModel:
    def initialize(self, args):
        checkpoint = json.loads(args["model_config"])["parameters"]["checkpoint"]["string_value"]
        self.tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        self.model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        self.family = pb_utils.MetricFamily("chat_tokens_total", "Tokens generated", pb_utils.MetricFamily.COUNTER)
        self.generated = self.family.Metric(labels={"model": args["model_name"]})

    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            try:
                prompt, max_tokens = self.read(request)
            except ValueError as problem:
                error = pb_utils.TritonError(str(problem), pb_utils.TritonError.INVALID_ARG)
                sender.send(pb_utils.InferenceResponse(error=error), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
                continue
            for text in self.decode(self.generate(prompt, max_tokens, sender.is_cancelled)):
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("text_output", np.array([text], object))]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def read(self, request):
        text = pb_utils.get_input_tensor_by_name(request, "text_input").as_numpy().item().decode()
        limit = pb_utils.get_input_tensor_by_name(request, "max_tokens")
        max_tokens = DEFAULT_MAX_TOKENS if limit is None else limit.as_numpy().item()
        chat = [{"role": "user", "content": text}]
        prompt = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
        room = max(0, self.model.config.max_position_embeddings - len(prompt))
        if not 0 < max_tokens <= room:
            raise ValueError(f"max_tokens is {max_tokens}; expected 1 or more, and this prompt leaves room for {room}")
        return prompt, max_tokens

    @torch.inference_mode()
    def generate(self, unread, max_tokens, is_cancelled):
        """Yield the likeliest token, again and again."""
        cache = None
        for _ in range(max_tokens):
            if is_cancelled():
                return
            step = self.model(torch.tensor([unread]), past_key_values=cache, logits_to_keep=1)
            token = step.logits[0, -1].argmax().item()
            if token == self.tokenizer.eos_token_id:
                return
            self.generated.increment(1)
            yield token
            unread, cache = [token], step.past_key_values

    def decode(self, tokens):
        """Yield the text that each token adds. One character may take several tokens."""
        seen, sent = [], 0
        for token in tokens:
            seen.append(token)
            text = self.tokenizer.decode(seen, skip_special_tokens=True).rstrip(UNFINISHED_CHARACTER)
            if len(text) > sent:
                yield text[sent:]
                sent = len(text)
