"""The settings that a model's `config.json` and `generation_config.json` may have.

Each architecture lists those that only it reads. Any other is refused.
"""

from jaxnets._pretrained import hub

# Settings that most architectures read.
_READ = (
    "model_type architectures id2label num_labels problem_type tie_word_embeddings *_token_id "
    "tokenizer_class is_decoder is_encoder_decoder vocab_size hidden_size intermediate_size "
    "max_position_embeddings num_attention_heads num_hidden_layers"
)
_RECORDS = (
    "_* *_version name name_or_path model_name language finetuning_task task_specific_params "
    "label2id id2tag tag2id total_flos transformers.js_config unsloth_* is_llama_config "
    "sentence_transformers sbert_ce_default_activation_function is_matryoshka "
    "matryoshka_dimensions *_token_ids"
)
# How PyTorch stores and runs a model, and what it returns.
_RUNNING = (
    "dtype torch_dtype use_bfloat16 torchscript xla_device attn_implementation use_cache "
    "use_flash_attn use_flash_attention deterministic_flash_attn reorder_and_upcast_attn "
    "reference_compile pretraining_tp chunk_size_feed_forward return_dict output_attentions "
    "output_hidden_states output_past keys_to_ignore_at_inference"
)
# For training from scratch, and for heads that are not modelled.
_TRAINING = (
    "initializer_* sinusoidal_pos_embds gradient_checkpointing tf_legacy_loss loss_type "
    "sparse_prediction sparse_pred_ignore_index repad_logits_with_grad qa_dropout summary_* "
    "*_dropout *_dropout_prob drop_path_rate out_features out_indices stage_names "
    "apply_layernorm reshape_hidden_states"
)
# Written by the code that first trained a model, or by an older transformers. None is read.
_LEFTOVERS = (
    "directionality pooler_* embedding_size lstm_embedding_size tie_weights_ n_ctx n_special "
    "predict_special_tokens max_sequence_length prefix tie_encoder_decoder "
    "cross_attention_hidden_size emb_size cell pre_trained structure max_seq_length "
    "model_max_length padding"
)
# Settings that change what the same tensors compute, each with the only supported value.
ASSUMED = {
    "add_cross_attention": False,
    "pruned_heads": {},
    "quantization_config": None,
    "auto_map": None,  # the model brings its own code
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "use_mrope": False,
    "use_bidirectional_attention": False,
    "causal_mask": False,
    "bias": False,
}

# How many tokens to write and whether to sample them, which each call says for itself.
_DECODING = (
    "max_length max_new_tokens max_time do_sample temperature top_k top_p top_h min_p typical_p "
    "epsilon_cutoff eta_cutoff num_beams num_beam_groups diversity_penalty length_penalty "
    "early_stopping penalty_alpha num_return_sequences repetition_penalty"
)
# How transformers runs the loop, and what it returns.
_LOOP = (
    "cache_implementation cache_config max_cache_len compile_config disable_compile low_memory "
    "prefill_chunk_size *assistant* target_lookbehind output_scores output_logits "
    "return_dict_in_generate remove_invalid_values renormalize_logits chat_format"
)
# Settings that change which token is chosen, each with the value at which it changes nothing.
_PLAIN_DECODING = {
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "guidance_scale": 1.0,
    "token_healing": False,
    "bad_words_ids": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
}
# Older models have the settings for generation in config.json.
IN_CONFIG = _READ, _RECORDS, _RUNNING, _TRAINING, _LEFTOVERS, _DECODING, _LOOP, *_PLAIN_DECODING
GENERATION = hub.Known("*_token_id", _RECORDS, _RUNNING, _DECODING, _LOOP, assumed=_PLAIN_DECODING)
GENERATION_IN_CONFIG = hub.Known("*", assumed=_PLAIN_DECODING)
