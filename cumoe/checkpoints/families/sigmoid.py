"""The families that score each expert on its own, nearly all by a sigmoid. Keyed by `model_type`.

What a row assumes for a key that a config leaves out is what the model's own code assumes.
"""

from . import rules
from .family import INNER, OUTER, W132, Family, Norm, Stacks, within

BIAS = "e_score_correction_bias"
UP_DOWN = ("up_proj", "down_proj")

# A sigmoid with a correction bias, normalized and scaled; dense layers first; a shared expert.
SIGMOID = Family(
    layers=rules.after_dense,
    routing=(rules.sigmoid, rules.scaled),
    bias=f"gate.{BIAS}",
    shared=within("shared_experts"),
).assuming(first_k_dense_replace=1, n_shared_experts=1, norm_topk_prob=True)

# DeepSeek-V3's block, which also has groups of experts.
IN_GROUPS = (rules.groups, rules.stated_normalize, rules.scaled)
GROUPED = SIGMOID.but(routing=(rules.sigmoid, *IN_GROUPS))
SCALED = GROUPED.assuming(routed_scaling_factor=2.5)
DEEPSEEK_V3 = SCALED.assuming(n_group=8, topk_group=4, first_k_dense_replace=3)
GLM5 = SCALED.assuming(first_k_dense_replace=3)
MIMO = GROUPED.but(shared=())
DOTS_TOWER = SIGMOID.but(
    config_path=("vision_config",),
    restated=rules.dots_tower,
    root="vision_encoder.blocks",
    router="gate_weight",
    bias="router_bias",
    projections=("fc1", "fc3", "fc2"),
    shared=(),
)
SARVAM = SCALED.but(bias="gate.expert_bias")

DEEPSEEK_V4 = SIGMOID.but(
    layers=rules.all_layers,
    root="layers",
    block="ffn",
    routing=(rules.stated_score, rules.scaled),
    bias="gate.bias",
    table="gate.tid2eid",
    width_keys=("moe_intermediate_size", "intermediate_size"),
    projections=W132,
    activation=rules.clamped_swiglu,
    shared=within("shared_experts", W132),
).assuming(scoring_func="sqrtsoftplus", routed_scaling_factor=1.5, swiglu_limit=10.0)
DEEPSEEK_V41 = DEEPSEEK_V4.but(
    left_out=("gate.bias_vl",),
    renamed_in_prediction={
        "num_experts": "dspark_n_routed_experts",
        "num_experts_per_tok": "dspark_num_experts_per_tok",
    },
)

LING = SIGMOID.but(
    routing=(rules.stated_score, *IN_GROUPS),
    bias="gate.expert_bias",
    bias_flag="moe_router_enable_expert_bias",
    shared_width=rules.counted_and_stated,
).assuming(scoring_func="softmax", first_k_dense_replace=0)
LING3 = LING.but(activation=rules.step_swiglu, shared_activation=rules.shared_step_swiglu).assuming(
    scoring_func="sigmoid",
    moe_router_enable_expert_bias=True,
    n_group=8,
    topk_group=4,
    routed_scaling_factor=2.5,
    first_k_dense_replace=2,
)

LATENT = ("routed_expert_down_proj", "routed_expert_up_proj")
KIMI_LINEAR = GROUPED.but(block="block_sparse_moe", projections=W132)
KIMI_K3 = KIMI_LINEAR.but(
    root=OUTER,
    routing=(rules.stated_score, *IN_GROUPS),
    activation=rules.kimi_swiglu,
    latent=LATENT,
    norms={"sum": Norm("routed_expert_norm.weight", flag="latent_moe_use_norm")},
).assuming(scoring_func="sigmoid", first_k_dense_replace=0, n_shared_experts=0, rms_norm_eps=1e-6)

HY3 = SIGMOID.but(router="router.gate", bias="expert_bias", shared=within("shared_mlp"))
HY4 = GROUPED.but(activation=rules.clamped_swiglu, shared_activation=rules.swiglu).assuming(
    routed_scaling_factor=2.827, swiglu_limit=10.0
)
HY4_FLASH = HY4.but(
    latent=LATENT, norms={"output": Norm("combine_output_norm.weight", flag="sandwich_norm")}
).assuming(sandwich_norm=True, rms_norm_eps=1e-5)

MINIMAX_M2 = Family(
    block="block_sparse_moe",
    routing=(rules.sigmoid,),
    bias=BIAS,
    width_keys=("intermediate_size",),
    projections=W132,
)
MINIMAX_M3 = MINIMAX_M2.but(
    layers=rules.after_dense,
    root=OUTER,
    routing=SIGMOID.routing,
    activation=rules.gpt_oss_swiglu,
    shared=SIGMOID.shared,
    shared_width=rules.stated,
).assuming(routed_scaling_factor=2.0)

STEP3 = Family(
    layers=rules.step_layers,
    block="moe",
    routing=(rules.stated_normalize,),
    stacks=Stacks(("gate_proj.weight", "up_proj.weight", "down_proj.weight")),
    shared=within("../share_expert"),
    shared_width=rules.stated,
).assuming(first_k_dense_replace=1)
STEP5 = STEP3.but(
    routing=(rules.stated_score, rules.stated_normalize, rules.scaled),
    bias="router_bias",
    activation=rules.step_swiglu,
    shared_activation=rules.shared_step_swiglu,
).assuming(scoring_func="sigmoid", norm_topk_prob=True)
STEP3P5 = STEP5.assuming(first_k_dense_replace=3)

NEMOTRON = GROUPED.but(
    layers=rules.nemotron_layers,
    root="backbone.layers",
    block="mixer",
    projections=UP_DOWN,
    stacks=Stacks(within("experts", UP_DOWN)),
    activation=rules.relu2,
    shared=within("shared_experts", UP_DOWN),
    shared_width=rules.stated,
    latent=("fc1_latent_proj", "fc2_latent_proj"),
)

INKLING = Family(
    root="model.llm.layers",
    routing=(rules.stated_score, rules.scaled),
    bias="gate.bias",
    width_keys=("moe_intermediate_size", "intermediate_size"),
    stacks=Stacks(("experts.w13_weight", "experts.w2_weight"), interleaved=True),
).assuming(scoring_func="sigmoid", routed_scaling_factor=8.0)
INKLING1 = INKLING.but(
    requires={"shared_expert_sink": True},
    layers=rules.after_dense,
    expert_scale="gate.global_scale",
    shared=within("shared_experts", ("shared_w13_weight", "shared_w2_weight")),
    routed_shared=True,
).assuming(n_shared_experts=2)
INKLING2 = INKLING.but(activation=rules.inkling_swiglu).assuming(
    mlp_gate_softcap=4.0, mlp_up_softcap=25.0
)

KOLIBRI = Family(
    routing=(rules.sigmoid, rules.bias_on_logits, rules.stated_normalize),
    bias="../moe.router.expert_bias",
    shared=SIGMOID.shared,
    shared_width=rules.stated,
)
LLAMA4 = Family(
    layers=rules.llama4_layers,
    root=OUTER,
    block="feed_forward",
    router="router",
    routing=(rules.sigmoid, rules.never_normalize),
    width_keys=("intermediate_size",),
    stacks=Stacks(transposed=True),
    weight_on_input=True,
    shared=within("shared_expert"),
).assuming(n_shared_experts=1)

FAMILIES = {
    "afmoe": SIGMOID.but(
        requires={"route_norm": True}, router="router.gate", bias="expert_bias"
    ).assuming(n_shared_experts=2),
    "axk1": SCALED.but(norms={"output": Norm("../post_mlp_layernorm.weight")}).assuming(
        n_group=8, topk_group=4, rms_norm_eps=1e-6
    ),
    "axk2": SCALED.but(routing=(*SCALED.routing, rules.dropped_groups_score_zero)),
    "bailing_hybrid": LING3,
    "bailing_moe": LING,
    "bailing_moe_linear": LING,
    "bailing_moe_v2": LING,
    "bailing_moe_v3_vl": LING3,
    "beam": DEEPSEEK_V3.but(shared=()),
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v32": DEEPSEEK_V3,
    "deepseek_v4": DEEPSEEK_V4,
    "deepseek_v41": DEEPSEEK_V41,
    "dots1": GROUPED.assuming(first_k_dense_replace=0, n_shared_experts=0, norm_topk_prob=False),
    "dots3_note": GROUPED.but(shared_width=rules.counted_and_stated, companion=DOTS_TOWER),
    "ergo": SIGMOID.but(
        root="layers",
        block="feed_forward",
        router="gate_kernel",
        bias="router_bias",
        projections=UP_DOWN,
        stacks=Stacks(UP_DOWN, transposed=True),
        activation=rules.relu2,
        shared=("shared_up_proj", "shared_down_proj"),
        shared_width=rules.stated,
        norms={
            "experts": Norm("expert_output_norm.scale", per_expert=True),
            "shared": Norm("shared_expert_output_norm.scale"),
        },
    ).assuming(routed_scaling_factor=8**0.5, rms_norm_eps=1e-12),
    "exaone_moe": SCALED.but(bias=BIAS),
    "flint": Family(
        layers=rules.qwen_layers,
        routing=(rules.sigmoid, rules.stated_normalize),
        shared=within("shared_expert"),
        shared_width=rules.stated,
    ).assuming(mlp_only_layers=[0, 1], norm_topk_prob=True),
    "glm4_moe": GROUPED,
    "glm4_moe_lite": GROUPED.assuming(routed_scaling_factor=1.8),
    "glm4v_moe": GROUPED.but(root=INNER),
    "glm5_next": GLM5.but(root=INNER, activation=rules.clamped_swiglu).assuming(swiglu_limit=10.0),
    "glm_moe_dsa": GLM5,
    "hy_v3": HY3.assuming(routed_scaling_factor=2.826),
    "hy_v4": HY4,
    "hy_v4_flash": HY4_FLASH,
    "hy_v4_flash_vl": HY4_FLASH,
    "hy_v4_vl": HY4,
    "inkling": INKLING1,
    "inkling2": INKLING2,
    "inkling2_loop": INKLING2,
    "inkling_mm_model": INKLING1,
    "kimi_k2": DEEPSEEK_V3,
    "kimi_k25": DEEPSEEK_V3.but(root=OUTER),
    "kimi_k3": KIMI_K3,
    "kimi_k31": KIMI_K3,
    "kimi_linear": KIMI_LINEAR.assuming(routed_scaling_factor=2.446),
    "kolibri1": KOLIBRI,
    "kolibri1_1": KOLIBRI.but(layers=rules.qwen_layers).assuming(mlp_only_layers=[0, 1]),
    "laguna": SIGMOID.but(
        requires={"moe_apply_router_weight_on_input": False},
        routing=(*SIGMOID.routing, rules.capped_logits),
        bias=f"experts.{BIAS}",
        shared=within("shared_expert"),
        shared_width=rules.stated,
    ),
    "lfm2_moe": SIGMOID.but(
        block="feed_forward",
        routing=(*SIGMOID.routing, rules.stated_normalize),
        bias="expert_bias",
        bias_flag="use_expert_bias",
        projections=W132,
        shared=(),
    ).assuming(first_k_dense_replace=2, use_expert_bias=True),
    "llama4": LLAMA4,
    "mimo_v2": MIMO,
    "mimo_v2_flash": MIMO,
    "minicpm5_moe": GROUPED.assuming(routed_scaling_factor=3.66),
    "minimax_m2": MINIMAX_M2,
    "minimax_m3_vl": MINIMAX_M3,
    "muse_spark": SIGMOID.but(
        root=INNER,
        routing=(*SIGMOID.routing, rules.multiplied_logits),
        shared=(),
        latent=("pre_expert_proj", "post_expert_proj"),
        norms={
            "input": Norm("pre_expert_norm.weight", offset=1),
            "experts": Norm(
                "experts.post_expert_norm.weight", "post_norm_eps", offset=1, weight_first=True
            ),
        },
    ).assuming(
        first_k_dense_replace=0, output_multiplier=32**-0.5, rms_norm_eps=1e-5, post_norm_eps=1e-8
    ),
    "nemo_speechlm": NEMOTRON.but(root="llm.model.layers"),
    "nemotron_h": NEMOTRON,
    "nemotron_h_omni": NEMOTRON.but(root="language_model.backbone.layers"),
    "param2moe": SARVAM.assuming(n_shared_experts=2),
    "sarvam_mla": SCALED,
    "sarvam_moe": SARVAM,
    "solar_open": GROUPED.but(layers=rules.all_layers),
    "step3p5": STEP3P5,
    "step3p7": STEP3P5,
    "step5": STEP5,
    "step5_vl": STEP5,
}
