"""Small models with blocks. Stored pickles name `Own` here."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

TOKENS = torch.arange(24).view(2, 12) % 19 + 3


def mlp():
    return nn.Sequential(
        *(nn.Linear(8, 40), nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Linear(40, 8), nn.Tanh()),
        *(nn.Linear(8, 30), nn.ReLU(), nn.Linear(30, 3)),
    )


def t5(**options):
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 48, "num_layers": 1, "num_heads": 2, **options}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=30, decoder_start_token_id=0, **sizes)
    )


def opt():
    sizes = {"hidden_size": 16, "ffn_dim": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.OPTForCausalLM(
        transformers.OPTConfig(vocab_size=30, word_embed_proj_dim=16, **sizes)
    )


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 40), nn.Linear(40, 8)

    def forward(self, x):
        hidden = F.dropout(self.up(x).relu(), 0.5, training=self.training)
        return x + self.down(hidden)


def on_tokens(model):
    return model(input_ids=TOKENS, labels=TOKENS, use_cache=False).logits


def on_numbers(model):
    count = 1 + isinstance(model, nn.TransformerDecoderLayer)
    return model(*[torch.linspace(-2, 2, 80).view(2, 5, 8).sin()] * count)


T5_BLOCKS = [f"{s}coder.block.0.layer.{i}.DenseReluDense.w" for s, i in (("en", 1), ("de", 2))]
OPT_BLOCKS = [f"model.decoder.layers.{i}.fc" for i in range(2)]
LINEARS = {"linear1": "linear2"}
MODELS = {  # how to make it, how to call it, and each block's Linears
    "mlp": (mlp, on_numbers, {"0": "3", "5": "7"}),
    "encoder": (
        lambda: nn.TransformerEncoderLayer(8, 2, 40, batch_first=True),
        on_numbers,
        LINEARS,
    ),
    "decoder": (lambda: nn.TransformerDecoderLayer(8, 2, 40), on_numbers, LINEARS),
    "t5": (t5, on_tokens, {f"{name}i": f"{name}o" for name in T5_BLOCKS}),
    "opt": (opt, on_tokens, {f"{name}1": f"{name}2" for name in OPT_BLOCKS}),
    "own": (Own, on_numbers, {"up": "down"}),
}


def results(model, call):
    torch.manual_seed(0)
    y = call(model)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return y, torch.autograd.grad(y.square().sum(), weights, materialize_grads=True)
