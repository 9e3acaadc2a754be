"""The families that score the experts by a softmax. Keyed by `model_type`.

What a row assumes for a key that a config leaves out is what the model's own code assumes.
"""

from . import rules
from .family import INNER, OUTER, STACKS, W132, Family, Norm, Stacks, within
from .sigmoid import STEP3

# For the families whose dense MLPs, if they have any, are as wide as their experts.
ONE_WIDTH = Family(width_keys=("intermediate_size",))

MIXTRAL = ONE_WIDTH.but(block="block_sparse_moe", projections=W132)
OLMOE = ONE_WIDTH.but(routing=(rules.stated_normalize,))
GPT_OSS = ONE_WIDTH.but(
    router="router",
    stacks=Stacks(transposed=True, interleaved=True),
    activation=rules.gpt_oss_swiglu,
    biases=True,
)

QWEN3 = Family(layers=rules.qwen_layers, routing=(rules.stated_normalize,))
QWEN2 = QWEN3.but(
    shared=within("shared_expert"), shared_width=rules.stated, shared_gate="shared_expert_gate"
)
TALKER = QWEN2.but(
    config_path=("talker_config", "text_config"),
    enabled_by="enable_audio_output",
    modules=("talker", "code2wav"),
    layers=rules.all_layers,
    root="talker.model.layers",
)
QWEN4 = QWEN2.but(layers=rules.all_layers, root=INNER).assuming(norm_topk_prob=True)

GRANITE = ONE_WIDTH.but(
    block="block_sparse_moe",
    router="router.layer",
    stacks=Stacks(("input_linear.weight", "output_linear.weight")),
)
GRANITE4 = GRANITE.but(
    layers=rules.all_if_experts,
    shared=within("../shared_mlp", ("input_linear", "output_linear")),
    shared_width=rules.stated,
).assuming(shared_expert_intermediate_size=0)

# Dense layers first, and a shared expert.
SHARED = Family(layers=rules.after_dense, shared=within("shared_experts"))

DEEPSEEK_V2 = SHARED.but(
    # With `norm_topk_prob`, DeepSeek's code, transformers and vLLM each compute something else.
    requires={"norm_topk_prob": False, "scoring_func": "softmax"},
    routing=(rules.groups_by_best, rules.never_normalize, rules.scaled),
).assuming(n_shared_experts=2)
DEEPSEEK_OCR = DEEPSEEK_V2.assuming(first_k_dense_replace=1)

ERNIE = SHARED.but(
    requires={"moe_norm_min": 1e-12}, bias="moe_statics.e_score_correction_bias"
).assuming(n_shared_experts=2)
ERNIE_VL = ERNIE.assuming(first_k_dense_replace=1)
ERNIE_IMAGES = ERNIE_VL.but(  # The shared expert is read once, with the experts for text.
    router="gate.weight_1", shared=(), left_out=("gate.weight", "shared_experts"), expert_set=1
)

MISTRAL = SHARED.but(
    root="layers",
    block="",
    routing=(rules.groups, rules.scaled),
    projections=W132,
    shared=within("shared_experts", W132),
)
MISTRAL_PARAMS = MISTRAL.but(section="moe", renamed={"hidden_act": "activation"})

GEMMA4 = Family(
    layers=rules.all_if_experts,
    root=INNER,
    block="",
    router="router.proj",
    routing=(rules.logits_over_root_of_hidden,),
    expert_scale="router.per_expert_scale",
    activation=rules.geglu_tanh,
    norms={"router": Norm("router.scale"), "input": Norm("pre_feedforward_layernorm_2.weight")},
).assuming(rms_norm_eps=1e-6)

FAMILIES = {
    "aria": ONE_WIDTH.but(
        root=OUTER,
        router="router",
        stacks=Stacks(("experts.fc1.weight", "experts.fc2.weight"), transposed=True),
        shared=SHARED.shared,
    ).assuming(n_shared_experts=2),
    "cohere2_moe": SHARED.but(
        routing=(rules.cohere_score,), width_keys=("intermediate_size",)
    ).assuming(norm_topk_prob=True, shared_expert_combination_strategy="average"),
    "dbrx": Family(
        section="ffn_config",
        renamed={"hidden_size": "d_model"},
        root="transformer.blocks",
        block="ffn",
        router="router.layer",
        routing=(rules.dbrx_normalize,),
        width_keys=("ffn_hidden_size",),
        stacks=Stacks(within("experts.mlp", ("w1", "v1", "w2")), flat=True),
        activation=rules.dbrx_swiglu,
    ).assuming(moe_normalize_expert_weights=1),
    "deepseek_ocr2": DEEPSEEK_OCR,
    "deepseek_v2": DEEPSEEK_V2,
    "diffusion_gemma": GEMMA4.but(root="model.decoder.layers"),
    "ernie4_5_moe": ERNIE.but(layers=rules.ernie_layers),
    "ernie4_5_vl_moe": ERNIE_VL.but(
        router="gate.weight", left_out=("gate.weight_1",), expert_set=0, companion=ERNIE_IMAGES
    ),
    "flex_olmo": OLMOE,
    "gemma4": GEMMA4.assuming(enable_moe_block=False),
    "gpt_oss": GPT_OSS,
    "granitemoe": GRANITE,
    "granitemoe_swa": GRANITE4.but(router="router", stacks=STACKS),
    "granitemoehybrid": GRANITE4.assuming(shared_expert_intermediate_size=1024),
    "granitemoeshared": GRANITE4,
    "hunyuan_v1_moe": ONE_WIDTH.but(router="gate.wg", shared=within("shared_mlp")).assuming(
        n_shared_experts=1
    ),
    "jamba": ONE_WIDTH.but(
        layers=rules.jamba_layers,
        block="feed_forward",
        router="router",
        routing=(rules.never_normalize,),
    ),
    "jetmoe": GRANITE.but(
        renamed={"hidden_act": "activation_function"},
        block="mlp",
        width_keys=("intermediate_size", "ffn_hidden_size"),
        output_bias="bias",
    ),
    "lara_mini": QWEN4.but(root="model.layers", shared_gate=None),
    "longcat_flash": Family(
        renamed={"num_hidden_layers": "num_layers"},
        requires={"zero_expert_type": "identity"},
        router="router.classifier",
        routing=(rules.never_normalize, rules.scaled),
        bias="router.e_score_correction_bias",
    ).assuming(routed_scaling_factor=6.0, zero_expert_num=256),
    "mellum": QWEN3.but(layers=rules.after_dense).assuming(norm_topk_prob=True),
    "minimax": MIXTRAL,
    "mistral4": SHARED.but(routing=(*MISTRAL.routing, rules.stated_normalize)).assuming(
        n_shared_experts=1, norm_topk_prob=True
    ),
    "mistral_large4": MISTRAL.assuming(first_k_dense_replace=1, n_shared_experts=1),
    "mixtral": MIXTRAL,
    "olmoe": OLMOE,
    "openai_privacy_filter": GPT_OSS.but(stacks=Stacks(transposed=True)),
    "phimoe": MIXTRAL.but(routing=(rules.sparsemixer,)),
    "qwen2_moe": QWEN2,
    "qwen3_5_moe": QWEN4.but(routing=()),
    "qwen3_moe": QWEN3,
    "qwen3_next": QWEN2.assuming(norm_topk_prob=True),
    "qwen3_omni_moe": QWEN3.but(root="thinker.model.layers", companion=TALKER).assuming(
        norm_topk_prob=True
    ),
    "qwen3_vl_moe": QWEN3.but(
        root=INNER, routing=(), stacks=Stacks(transposed=True, either_way=True)
    ),
    "qwen4_exp": QWEN4,
    "qwen4_moe": QWEN4,
    "step3": STEP3,
    "step3_vl": STEP3,
    "unlimited_ocr": DEEPSEEK_OCR,
}
