"""Tiny transformers architectures with random weights, each trained on its own loss."""

import peft
import torch
import transformers as tf
from cases import case, chosen

VOCABULARY = 64
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER = {**LAYERS, "intermediate_size": 32}
DECODER = {**TOKENS, **ENCODER, "num_key_value_heads": 1}
BOTH = {
    **TOKENS,
    "d_model": 16,
    "decoder_start_token_id": 1,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
}
T5 = {**TOKENS, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
PATCHES = {**ENCODER, "image_size": 16, "patch_size": 8}


def tokens():
    return torch.randint(3, VOCABULARY, (4, 8))


def padding():
    return (torch.arange(8) < torch.tensor([[8], [8], [6], [5]])).long()


def next_tokens():
    ids, mask = tokens(), padding()
    return ids, {"attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def masked_tokens():
    ids, hidden = tokens(), torch.rand(4, 8) < 0.3
    return ids.masked_fill(hidden, 3), {"attention_mask": padding(), "labels": ids.masked_fill(~hidden, -100)}


def sentences():
    return tokens(), {"attention_mask": padding(), "labels": torch.randint(2, (4,))}


def translations():
    return tokens(), {"attention_mask": padding(), "labels": tokens()}


def images():
    return torch.randn(4, 3, 16, 16), {"labels": torch.randint(2, (4,))}


@case
def gpt2():
    return tf.GPT2LMHeadModel(tf.GPT2Config(**TOKENS, n_embd=16, n_layer=2, n_head=2, n_positions=8)), next_tokens


@case
def gpt_neox():
    return tf.GPTNeoXForCausalLM(tf.GPTNeoXConfig(**TOKENS, **ENCODER)), next_tokens


@case
def gptj():
    return tf.GPTJForCausalLM(tf.GPTJConfig(**TOKENS, n_embd=16, n_layer=2, n_head=2, rotary_dim=4)), next_tokens


@case
def opt():
    return tf.OPTForCausalLM(tf.OPTConfig(**TOKENS, **LAYERS, ffn_dim=32, word_embed_proj_dim=16)), next_tokens


@case
def bloom():
    return tf.BloomForCausalLM(tf.BloomConfig(**TOKENS, hidden_size=16, n_layer=2, n_head=2)), next_tokens


@case
def falcon():
    return tf.FalconForCausalLM(tf.FalconConfig(**TOKENS, **LAYERS)), next_tokens


@case
def llama():
    return tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER)), next_tokens


@case
def llama_lora():
    adapters = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.1, task_type="CAUSAL_LM")
    return peft.get_peft_model(tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER)), adapters), next_tokens


@case
def llama_checkpointed():
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER, use_cache=False))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model, next_tokens


@case
def mistral():
    return tf.MistralForCausalLM(tf.MistralConfig(**DECODER, sliding_window=4)), next_tokens


@case
def mixtral():
    config = tf.MixtralConfig(**DECODER, num_local_experts=4, output_router_logits=True)
    return tf.MixtralForCausalLM(config), next_tokens


@case
def qwen3():
    return tf.Qwen3ForCausalLM(tf.Qwen3Config(**DECODER, head_dim=8)), next_tokens


@case
def gemma2():
    return tf.Gemma2ForCausalLM(tf.Gemma2Config(**DECODER, head_dim=8)), next_tokens


@case
def phi():
    return tf.PhiForCausalLM(tf.PhiConfig(**DECODER)), next_tokens


@case
def mamba():
    return tf.MambaForCausalLM(tf.MambaConfig(**TOKENS, hidden_size=16, num_hidden_layers=2, state_size=4)), next_tokens


@case
def bert():
    return tf.BertForMaskedLM(tf.BertConfig(**TOKENS, **ENCODER)), masked_tokens


@case
def bert_classifier():
    return tf.BertForSequenceClassification(tf.BertConfig(**TOKENS, **ENCODER)), sentences


@case
def roberta():
    return tf.RobertaForMaskedLM(tf.RobertaConfig(**TOKENS, **ENCODER)), masked_tokens


@case
def distilbert():
    config = tf.DistilBertConfig(**TOKENS, dim=16, n_layers=2, n_heads=2, hidden_dim=32)
    return tf.DistilBertForSequenceClassification(config), sentences


@case
def albert():
    return tf.AlbertForMaskedLM(tf.AlbertConfig(**TOKENS, **ENCODER, embedding_size=8)), masked_tokens


@case
def electra():
    return tf.ElectraForSequenceClassification(tf.ElectraConfig(**TOKENS, **ENCODER, embedding_size=8)), sentences


@case
def deberta_v2():
    config = tf.DebertaV2Config(
        **TOKENS, **ENCODER, pooler_hidden_size=16, relative_attention=True, pos_att_type=["c2p", "p2c"]
    )
    return tf.DebertaV2ForSequenceClassification(config), sentences


@case
def t5():
    return tf.T5ForConditionalGeneration(tf.T5Config(**T5)), translations


@case
def bart():
    return tf.BartForConditionalGeneration(tf.BartConfig(**BOTH)), translations


@case
def marian():
    return tf.MarianMTModel(tf.MarianConfig(**BOTH)), translations


@case
def whisper():
    config = tf.WhisperConfig(**BOTH, num_mel_bins=8, max_source_positions=8)
    return tf.WhisperForConditionalGeneration(config), lambda: (torch.randn(4, 8, 16), {"labels": tokens()})


@case
def wav2vec2():
    convolutions = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = tf.Wav2Vec2Config(**TOKENS, **ENCODER, **convolutions, **positions, mask_time_length=2)
    return tf.Wav2Vec2ForCTC(config), lambda: (torch.randn(4, 200), {"labels": tokens()})


@case
def vit():
    return tf.ViTForImageClassification(tf.ViTConfig(**PATCHES)), images


@case
def swin():
    config = tf.SwinConfig(image_size=16, patch_size=2, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4)
    return tf.SwinForImageClassification(config), images


@case
def resnet():
    config = tf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return tf.ResNetForImageClassification(config), images


@case
def convnext():
    config = tf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    return tf.ConvNextForImageClassification(config), images


@case
def clip():
    def captioned():
        ids = torch.cat([tokens(), torch.full((4, 1), 2)], 1)
        return ids, {"pixel_values": torch.randn(4, 3, 16, 16), "return_loss": True}

    config = tf.CLIPConfig(text_config={**TOKENS, **ENCODER}, vision_config=PATCHES, projection_dim=8)
    return tf.CLIPModel(config), captioned


# Several have a submodule called `model`, which a variable of that name would hide.
network, make_batch = chosen()
network.train()
trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
# LoRA's first factor gets no gradient until its second has moved from zero.
watched = next(parameter for name, parameter in trained.items() if parameter.ndim > 1 and "lora_A" not in name)
optimizer = torch.optim.AdamW(trained.values(), lr=1e-3)
for _ in range(10):
    x, rest = make_batch()
    loss = network(x, **rest).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
torch.save(network.state_dict(), "result.pt")
