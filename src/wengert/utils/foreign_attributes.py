"""The attributes of other libraries' classes for which `habits` has advice, by the name of wengert's class.

The classes need these names before the table is loaded. `python -m tests.support.porting_tables` writes this file.
"""

FOREIGN_ATTRIBUTES = {
    "Compiled": """
        get_concrete_function lower
    """,
    "Dataset": """
        apply as_numpy_iterator bucket_by_sequence_length cardinality concatenate element_spec enumerate flat_map
        from_tensors interleave list_files range reduce sample_from_datasets take_while unbatch window with_options zip
    """,
    "Module": """
        add add_loss add_module add_variable add_weight append apply bfloat16 buffers call children compile count_params
        cpu cuda device double embeddings evaluate fit float get_layer get_parameter get_submodule get_weights half
        hidden_size in_channels in_features init kernel load_weights losses named_buffers named_children named_modules
        non_trainable_variables non_trainable_weights out_channels out_features param predict register_backward_hook
        register_buffer register_forward_hook register_forward_pre_hook register_full_backward_hook register_module
        register_parameter reset_parameters save save_weights set_weights submodules summary train_on_batch trainable
        trainable_variables trainable_weights type variables weights
    """,
    "Optimizer": """
        add_param_group apply build defaults get_config get_weights init iterations learning_rate state update variables
    """,
    "Tensor": """
        H abs_ add_ addcdiv addcdiv_ addcmul addcmul_ addmm addressable_shards adjoint allclose amax amin aminmax angle
        argwhere as_strided at atan2 baddbmm base bernoulli bernoulli_ bfloat16 bincount bitwise_and bitwise_or
        bitwise_xor bmm bool broadcast_to byte byteswap cholesky cholesky_solve chunk clamp clamp_ clamp_max clamp_min
        clip_ contiguous copy_ corrcoef count_nonzero cov cpu cross ctypes cuda data data_ptr det detach_ devices diag
        diag_embed diff digamma dim div_ divide double element_size eq equal erfc erfinv eval exp2 exp_ expand expand_as
        fill_ flags flip fliplr flipud float floor_divide fmod gather ge get_device get_shape greater greater_equal gt
        half histc histogram hypot index_add index_add_ index_copy index_copy_ index_fill index_fill_ index_put
        index_put_ index_select inner int inverse is_complex is_contiguous is_cpu is_cuda is_floating_point is_leaf
        is_sparse isclose itemset kron kthvalue layout le lerp less less_equal lgamma log_ log_softmax logaddexp logdet
        logical_and logical_not logical_or logical_xor logit logsumexp long lt mH masked_fill masked_fill_
        masked_scatter masked_scatter_ masked_select matmul matrix_exp matrix_power median mm moveaxis movedim mul_
        multinomial multiply mv nan_to_num nanmean nansum narrow ndimension ne neg_ negative nelement new new_empty
        new_full new_ones new_tensor new_zeros norm normal_ not_equal numel outer permute pin_memory pinverse pow_ ptp
        qr quantile read_value ref relu_ remainder repeat_interleave reshape_as resize resize_ roll rot90 scatter
        scatter_ scatter_add scatter_add_ scatter_nd_update scatter_update select set_shape sharding share_memory_ short
        sigmoid_ sinc softmax split sqrt_ squeeze_ storage stride strides sub_ subtract svd swapdims t take_along_dim
        tanh_ tensor_split tile to_dense to_sparse tofile topk transpose_ triangular_solve tril triu true_divide type
        type_as unbind unflatten unfold uniform_ unique unsqueeze unsqueeze_ value view view_as where
    """,
}
