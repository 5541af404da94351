"""All that this library takes from the private parts of Keras and TensorFlow.

`tests/test_compat.py` tries each piece, so that an upgrade fails there first.
"""

from keras_rnnbook._compat.activity_losses import (
    defer_activity_losses,
    defers_activity_losses,
    scale_activity_penalty,
    share_losses,
)
from keras_rnnbook._compat.cells import SequenceHooks
from keras_rnnbook._compat.compiled import (
    LossTerm,
    compile_token,
    compiled_losses,
    compiled_metrics,
    compute_loss,
    has_metrics,
    layer_metrics,
    set_lower_is_better,
)
from keras_rnnbook._compat.cudnn import keras_would_use_cudnn, run_cudnn
from keras_rnnbook._compat.deep_copies import DeepCopier, replay_graph
from keras_rnnbook._compat.dispatch import (
    FlatFunction,
    FlatTrace,
    array_reader,
    array_writer,
    cache_traces,
    flatten_with_tuple_paths,
    trace_flat,
    variable_reader,
)
from keras_rnnbook._compat.freezing import freeze_graph
from keras_rnnbook._compat.graphs import (
    GRAPHS_KEEP_TRAINING_ARGUMENT,
    INHERITED_TRAINING,
    Functional,
    Node,
    any_length_view,
    build_if_known,
    flat_inputs,
    graph_of,
    graph_of_call,
    input_name,
    input_structure,
    is_graph,
    nodes,
    output_structure,
)
from keras_rnnbook._compat.holders import Cache, Untracked
from keras_rnnbook._compat.jit import outermost_layer, xla_is_disabled, xla_is_supported
from keras_rnnbook._compat.kernels import as_one_kernel
from keras_rnnbook._compat.layers import (
    autocast,
    built_shapes,
    call_parameters,
    children,
    clone_layer,
    clone_layer_with_dtype,
    custom_objects,
    default_trainable_flags,
    direct_variables,
    generator_states,
    sublayers,
)
from keras_rnnbook._compat.libraries import load_library
from keras_rnnbook._compat.masks import (
    get_mask,
    ignore_mask_warnings,
    map_prediction,
    map_with_mask,
    replace_mask,
    set_mask,
)
from keras_rnnbook._compat.operations import (
    called_graph,
    run_operation,
    scratch_graph,
    watching_variables,
)
from keras_rnnbook._compat.optimizers import (
    apply_across_replicas,
    build_optimizer,
    optimizer_settings,
    stateless_apply,
)
from keras_rnnbook._compat.patches import patch_clone_model, patch_load_model
from keras_rnnbook._compat.programs import compile_ahead
from keras_rnnbook._compat.random_generators import private_random_generators
from keras_rnnbook._compat.rewriting import substitute_operations
from keras_rnnbook._compat.saving import (
    checkpoint_has_layer,
    confirm_overwrite,
    saved_assets,
    saved_operations,
    write_registered_name_to_h5,
)
from keras_rnnbook._compat.scopes import (
    StatelessScope,
    collected_losses,
    initialize_deferred,
    without_effects,
)
from keras_rnnbook._compat.shallow_copies import ShallowCopier
from keras_rnnbook._compat.symbolic import symbolic_tensorflow
from keras_rnnbook._compat.tracing import (
    TRACING_LOCK,
    call_eagerly,
    custom_gradient,
    function,
    hidden_from_trace,
    inline_functions,
    inside_xla,
    may_differentiate_twice,
    operation_types,
    optimization_barrier,
    runs_loop,
    tape_is_recording,
)
from keras_rnnbook._compat.trainer import TrainerHooks, without_autotuning
from keras_rnnbook._compat.views import (
    mask_accepting_view,
    rebound_view,
    replace_inner_loop,
    unconnected_view,
    view_as,
    view_of,
)
from keras_rnnbook._compat.watching import AttributeWatcher, TraceCache, public_attributes
