// Prefixes the names that the library's files share, so that a static build cannot clash with an app's own.

#ifndef LLMC_NAMES_H
#define LLMC_NAMES_H

#define allocate_pages llmc_private_allocate_pages
#define attention_op llmc_private_attention_op
#define avx2_kernels llmc_private_avx2_kernels
#define avx512_kernels llmc_private_avx512_kernels
#define binary_op llmc_private_binary_op
#define convolution_op llmc_private_convolution_op
#define dotprod_kernels llmc_private_dotprod_kernels
#define enter_float_mode llmc_private_enter_float_mode
#define fail llmc_private_fail
#define find_kernels llmc_private_find_kernels
#define for_each_token llmc_private_for_each_token
#define free_pages llmc_private_free_pages
#define gather_op llmc_private_gather_op
#define leave_float_mode llmc_private_leave_float_mode
#define linear_op llmc_private_linear_op
#define load_tables llmc_private_load_tables
#define lookup_op llmc_private_lookup_op
#define map_file llmc_private_map_file
#define norm_op llmc_private_norm_op
#define op_types llmc_private_op_types
#define pool_expect llmc_private_pool_expect
#define pool_run llmc_private_pool_run
#define pool_start llmc_private_pool_start
#define pool_stop llmc_private_pool_stop
#define portable_kernels llmc_private_portable_kernels
#define position_op llmc_private_position_op
#define prefer_large_pages llmc_private_prefer_large_pages
#define recurrence_op llmc_private_recurrence_op
#define reduce_op llmc_private_reduce_op
#define release_pages llmc_private_release_pages
#define rope_op llmc_private_rope_op
#define run_tasks llmc_private_run_tasks
#define softmax_op llmc_private_softmax_op
#define store_op llmc_private_store_op
#define top_k_op llmc_private_top_k_op
#define unary_op llmc_private_unary_op
#define unmap_file llmc_private_unmap_file
#define usable_processors llmc_private_usable_processors

#endif
