"""What is right: transformers and PEFT in fp32, one request at a time."""

import peft
import torch
import transformers

TOLERANCE = 2e-3


class Judge:
    auto_class = transformers.AutoModelForCausalLM

    def __init__(self, model, adapters, dtype=torch.float32, device="cpu"):
        self._base, self._adapters, self._dtype, self._device = model, adapters, dtype, device
        self._models = {}
        self.vocab_sizes = {}  # of adapters whose base must be resized, as PEFT's users do

    def model(self, adapter):
        """Each adapter gets a base model of its own, so that none can affect another."""
        if adapter not in self._models:
            # Some versions skip Gemma 2's cap on the scores, unless the attention is eager.
            model = self.auto_class.from_pretrained(
                self._base, dtype=self._dtype, attn_implementation="eager"
            )
            if adapter in self.vocab_sizes:
                model.resize_token_embeddings(self.vocab_sizes[adapter], mean_resizing=False)
            if adapter and ":" in adapter:
                model = self._mix(model, [term.split(":") for term in adapter.split("+")])
            elif adapter:
                model = peft.PeftModel.from_pretrained(model, self._adapters / adapter)
            self._models[adapter] = model.to(self._device).eval()
        return self._models[adapter]

    def _mix(self, base, terms):
        """PEFT adds up the deltas of all its active adapters."""
        model = peft.PeftModel.from_pretrained(base, self._adapters / terms[0][0], "0")
        for i, (name, _) in enumerate(terms[1:], 1):
            model.load_adapter(self._adapters / name, str(i))
        model.base_model.set_adapter([str(i) for i in range(len(terms))])
        for module in model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                for i, (_, weight) in enumerate(terms):
                    module.set_scale(str(i), float(weight))
        return model

    @torch.no_grad()
    def logprobs(self, adapter, token_ids, **images):
        """Row i is the distribution of the token after token_ids[i]."""
        inputs = torch.tensor([token_ids], device=self._device)
        return (
            self.model(adapter or None)(input_ids=inputs, **images)
            .logits[0]
            .float()
            .log_softmax(-1)
            .cpu()
        )

    def score(self, adapter, prompt, token_ids, **images):
        """The log-probability of each of those tokens, and of the best at its place."""
        rows = self.logprobs(adapter, [*prompt, *token_ids], **images)[len(prompt) - 1 : -1]
        return rows[range(len(rows)), token_ids], rows.amax(-1)

    def check(self, adapter, prompt, answer, greedy=True, **images):
        """`answer` has token_ids and token_logprobs."""
        assert len(answer.token_ids) == len(answer.token_logprobs) > 0
        own, best = self.score(adapter, prompt, answer.token_ids, **images)
        assert (torch.tensor(answer.token_logprobs) - own).abs().max() <= TOLERANCE, adapter
        if greedy:
            assert (best - own).max() <= TOLERANCE, adapter
