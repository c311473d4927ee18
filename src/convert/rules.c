#include "convert/rules.h"

#define GAIN (WN_RULE_F32 | WN_RULE_PLUS_ONE)

/* The usual case: both names end in ".weight", and the tensors match one to one. */
#define WEIGHT(gguf, stored, columns, rows, flags) \
    { gguf ".weight", stored ".weight", WN_DIM_##columns, WN_DIM_##rows, flags, WN_DIM_ONE, NULL }

static const wn_rule embedding[] = {
    WEIGHT("token_embd", "embed_tokens", WIDTH, VOCABULARY, WN_RULE_8_BITS),
    {0},
};

static const wn_rule llama_output[] = {
    WEIGHT("output_norm", "norm", WIDTH, ONE, WN_RULE_F32),
    {0},
};

static const wn_rule qwen35_output[] = {
    WEIGHT("output_norm", "norm", WIDTH, ONE, GAIN),
    {0},
};

static const wn_rule qwen4_output[] = {
    WEIGHT("output_hc_norm", "hyper_connection_mixer.hc_norm", RESIDUAL, ONE, GAIN),
    WEIGHT("output_hc_down", "hyper_connection_mixer.input_mix_weight_down", RESIDUAL, LOW_RANK, WN_RULE_8_BITS),
    WEIGHT("output_hc_up", "hyper_connection_mixer.input_mix_weight_up", LOW_RANK, RESIDUAL, WN_RULE_8_BITS),
    {0},
};

static const wn_rule llama_norms[] = {
    WEIGHT("attn_norm", "input_layernorm", WIDTH, ONE, WN_RULE_F32),
    WEIGHT("ffn_norm", "post_attention_layernorm", WIDTH, ONE, WN_RULE_F32),
    {0},
};

static const wn_rule qwen35_norms[] = {
    WEIGHT("attn_norm", "input_layernorm", WIDTH, ONE, GAIN),
    WEIGHT("post_attention_norm", "post_attention_layernorm", WIDTH, ONE, GAIN),
    {0},
};

static const wn_rule hyper_connections[] = {
    WEIGHT("hc_attn_norm", "attn_hyper_connection.hc_norm", RESIDUAL, ONE, GAIN),
    WEIGHT("hc_attn_down", "attn_hyper_connection.input_mix_weight_down", RESIDUAL, LOW_RANK, WN_RULE_8_BITS),
    WEIGHT("hc_attn_up", "attn_hyper_connection.input_mix_weight_up", LOW_RANK, RESIDUAL, WN_RULE_8_BITS),
    WEIGHT("hc_attn_inject", "attn_hyper_connection.block_inject_weight", RESIDUAL, STREAMS, WN_RULE_F32),
    WEIGHT("hc_ffn_norm", "mlp_hyper_connection.hc_norm", RESIDUAL, ONE, GAIN),
    WEIGHT("hc_ffn_down", "mlp_hyper_connection.input_mix_weight_down", RESIDUAL, LOW_RANK, WN_RULE_8_BITS),
    WEIGHT("hc_ffn_up", "mlp_hyper_connection.input_mix_weight_up", LOW_RANK, RESIDUAL, WN_RULE_8_BITS),
    WEIGHT("hc_ffn_inject", "mlp_hyper_connection.block_inject_weight", RESIDUAL, STREAMS, WN_RULE_F32),
    {0},
};

static const wn_rule ngrams[] = {
    WEIGHT("ple_key", "ple.key_proj", NGRAM_WIDTH, RESIDUAL, WN_RULE_8_BITS),
    WEIGHT("ple_value", "ple.value_proj", NGRAM_WIDTH, WIDTH, WN_RULE_8_BITS),
    WEIGHT("ple_conv1d", "ple.conv1d", NGRAM_CONV, RESIDUAL, WN_RULE_F32),
    WEIGHT("ple_norm_key", "ple.norm_key", RESIDUAL, ONE, GAIN),
    WEIGHT("ple_norm_query", "ple.norm_query", RESIDUAL, ONE, GAIN),
    WEIGHT("ple_norm_conv", "ple.norm_conv", RESIDUAL, ONE, GAIN),
    {0},
};

static const wn_rule llama_queries_and_keys[] = {
    WEIGHT("attn_q", "self_attn.q_proj", WIDTH, QUERIES, WN_RULE_PAIR_ROWS),
    WEIGHT("attn_k", "self_attn.k_proj", WIDTH, KEYS, WN_RULE_PAIR_ROWS),
    {0},
};

static const wn_rule gated_queries_and_keys[] = {
    WEIGHT("attn_q", "self_attn.q_proj", WIDTH, GATED_QUERIES, 0),
    WEIGHT("attn_k", "self_attn.k_proj", WIDTH, KEYS, 0),
    WEIGHT("attn_q_norm", "self_attn.q_norm", HEAD, ONE, GAIN),
    WEIGHT("attn_k_norm", "self_attn.k_norm", HEAD, ONE, GAIN),
    {0},
};

static const wn_rule values_and_output[] = {
    WEIGHT("attn_v", "self_attn.v_proj", WIDTH, KEYS, 0),
    WEIGHT("attn_output", "self_attn.o_proj", QUERIES, WIDTH, 0),
    {0},
};

static const wn_rule indexer[] = {
    {"indexer.q_proj.weight", "self_attn.indexer.index_qk_proj.weight", WN_DIM_WIDTH, WN_DIM_INDEX_QUERIES,
     WN_RULE_F32 | WN_RULE_FIRST_PART, WN_DIM_INDEX_HEAD, NULL},
    {"indexer.k_proj.weight", "self_attn.indexer.index_qk_proj.weight", WN_DIM_WIDTH, WN_DIM_INDEX_HEAD,
     WN_RULE_F32 | WN_RULE_SECOND_PART, WN_DIM_INDEX_QUERIES, NULL},
    WEIGHT("indexer.q_norm", "self_attn.indexer.q_layernorm", INDEX_HEAD, ONE, GAIN),
    WEIGHT("indexer.k_norm", "self_attn.indexer.k_layernorm", INDEX_HEAD, ONE, GAIN),
    {0},
};

static const wn_rule delta_net[] = {
    WEIGHT("attn_qkv", "linear_attn.in_proj_qkv", WIDTH, DELTA_QKV, WN_RULE_TILE_ROWS),
    WEIGHT("attn_gate", "linear_attn.in_proj_z", WIDTH, DELTA_VALUES, WN_RULE_TILE_ROWS),
    WEIGHT("ssm_alpha", "linear_attn.in_proj_a", WIDTH, DELTA_HEADS, WN_RULE_F32 | WN_RULE_TILE_ROWS),
    WEIGHT("ssm_beta", "linear_attn.in_proj_b", WIDTH, DELTA_HEADS, WN_RULE_F32 | WN_RULE_TILE_ROWS),
    WEIGHT("ssm_conv1d", "linear_attn.conv1d", DELTA_CONV, DELTA_QKV, WN_RULE_F32 | WN_RULE_TILE_ROWS),
    {"ssm_a", "linear_attn.A_log", WN_DIM_DELTA_HEADS, WN_DIM_ONE,
     WN_RULE_F32 | WN_RULE_TILE_COLUMNS | WN_RULE_MINUS_EXP, WN_DIM_ONE, NULL},
    {"ssm_dt.bias", "linear_attn.dt_bias", WN_DIM_DELTA_HEADS, WN_DIM_ONE, WN_RULE_F32 | WN_RULE_TILE_COLUMNS,
     WN_DIM_ONE, NULL},
    WEIGHT("ssm_norm", "linear_attn.norm", DELTA_HEAD, ONE, WN_RULE_F32),
    WEIGHT("ssm_out", "linear_attn.out_proj", DELTA_VALUES, WIDTH, WN_RULE_TILE_COLUMNS),
    {0},
};

static const wn_rule dense[] = {
    WEIGHT("ffn_gate", "mlp.gate_proj", WIDTH, FFN, 0),
    WEIGHT("ffn_up", "mlp.up_proj", WIDTH, FFN, 0),
    WEIGHT("ffn_down", "mlp.down_proj", FFN, WIDTH, 0),
    {0},
};

static const wn_rule experts[] = {
    WEIGHT("ffn_gate_inp", "mlp.gate", WIDTH, EXPERTS, WN_RULE_F32),
    WEIGHT("ffn_gate_inp_shexp", "mlp.shared_expert_gate", WIDTH, ONE, WN_RULE_F32),
    WEIGHT("ffn_gate_shexp", "mlp.shared_expert.gate_proj", WIDTH, SHARED_FFN, 0),
    WEIGHT("ffn_up_shexp", "mlp.shared_expert.up_proj", WIDTH, SHARED_FFN, 0),
    WEIGHT("ffn_down_shexp", "mlp.shared_expert.down_proj", SHARED_FFN, WIDTH, 0),
    {"ffn_gate_exps.weight", "mlp.experts.gate_up_proj", WN_DIM_WIDTH, WN_DIM_EXPERT_FFN, WN_RULE_FIRST_PART,
     WN_DIM_EXPERT_FFN, "gate_proj"},
    {"ffn_up_exps.weight", "mlp.experts.gate_up_proj", WN_DIM_WIDTH, WN_DIM_EXPERT_FFN, WN_RULE_SECOND_PART,
     WN_DIM_EXPERT_FFN, "up_proj"},
    {"ffn_down_exps.weight", "mlp.experts.down_proj", WN_DIM_EXPERT_FFN, WN_DIM_WIDTH, 0, WN_DIM_ONE, "down_proj"},
    {0},
};

const wn_rule_group wn_rule_groups[] = {
    {WN_HAS_TRUNK, WN_IN_MODEL, embedding},
    {WN_HAS_LLAMA, WN_IN_MODEL, llama_output},
    {WN_HAS_QWEN35, WN_IN_MODEL, qwen35_output},
    {WN_HAS_QWEN4, WN_IN_MODEL, qwen4_output},
    {WN_HAS_LLAMA, WN_IN_EVERY_LAYER, llama_norms},
    {WN_HAS_QWEN35, WN_IN_EVERY_LAYER, qwen35_norms},
    {WN_HAS_QWEN4, WN_IN_EVERY_LAYER, hyper_connections},
    {WN_HAS_QWEN4, WN_IN_NGRAM_LAYER, ngrams},
    {WN_HAS_LLAMA, WN_IN_ATTENTION, llama_queries_and_keys},
    {WN_HAS_HYBRID, WN_IN_ATTENTION, gated_queries_and_keys},
    {WN_HAS_TRUNK, WN_IN_ATTENTION, values_and_output},
    {WN_HAS_QWEN4, WN_IN_ATTENTION, indexer},
    {WN_HAS_HYBRID, WN_IN_DELTA_NET, delta_net},
    {WN_HAS_DENSE, WN_IN_EVERY_LAYER, dense},
    {WN_HAS_EXPERTS, WN_IN_EVERY_LAYER, experts},
    {0},
};
