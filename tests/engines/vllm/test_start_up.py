"""What the plugin does to vLLM before there is a model. No engine starts, but the classes are vLLM's own."""

import concurrent.futures
import inspect
import logging
import logging.handlers
import multiprocessing
import os
import pickle
import pkgutil
import sys
import types
from unittest import mock

import pytest

from engine_plugin import __version__
from tests.engines.vllm import harness

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def in_vllm(tmp_path_factory):
    """Calls a function in one process that has loaded vLLM's plugins, and keeps vLLM out of this one."""
    with mock.patch.dict(os.environ, harness.environment(tmp_path_factory.mktemp("start-up"))):
        pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        before_plugins = pool.submit(_load_plugins).result()

    def call(function, *args):
        return pool.submit(function, *args).result()

    call.before_plugins = before_plugins
    with pool:
        yield call


def _load_plugins():
    sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    from engine_plugin.engines.vllm import register

    stock = {"key": _cache_key(), "communicator": current_platform.get_device_communicator_cls()}
    modules = set(sys.modules)
    register()
    stock["imported"] = sorted(set(sys.modules) - modules)
    load_general_plugins()
    return stock


def _config(value=None):
    from vllm.config import VllmConfig

    return VllmConfig(additional_config={} if value is None else {"tpfuse": value})


def _cache_key(value=None):
    from vllm.config.utils import hash_factors

    return hash_factors(_config(value).compile_factors())


def _logged(function, *args):
    handler = logging.handlers.BufferingHandler(100)
    logging.getLogger("vllm.tpfuse").addHandler(handler)
    logging.getLogger("vllm.tpfuse").setLevel(logging.INFO)
    return function(*args), [record.getMessage() for record in handler.buffer]


def _register_again_and_look():
    from vllm.platforms import current_platform

    from engine_plugin.engines.vllm import register

    register()
    return current_platform.get_device_communicator_cls(), _start_worker(None), _start_worker(False)


def _start_worker(value, init_device=lambda: None):
    """Take vLLM's wrapper through the two hooked steps, around a worker that does nothing."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from engine_plugin.engines.vllm import register

    register()
    wrapper = WorkerWrapperBase()
    wrapper.vllm_config = _config(value)
    wrapper.worker = types.SimpleNamespace(init_device=init_device, initialize_from_config=lambda _: None)
    wrapper.init_device()
    wrapper.initialize_from_config([None])
    return wrapper.vllm_config.additional_config


def test_off_changes_nothing(in_vllm):
    stock = in_vllm.before_plugins
    assert {name.partition(".")[0] for name in stock["imported"]} <= {"engine_plugin", "platformdirs"}
    assert not any(name.startswith("engine_plugin.jit") for name in stock["imported"])
    assert in_vllm(_register_again_and_look) == (stock["communicator"], {}, {"tpfuse": False})


def _cache_key_of_another_version():
    with mock.patch("engine_plugin.engines.vllm._state.__version__", "99"):
        return _cache_key(True)


def test_options_and_version_reach_the_compile_cache_key(in_vllm, tmp_path):
    file = tmp_path / "options.yaml"
    file.write_text("fuse_norm: false")
    unfused = in_vllm(_cache_key, {"fuse_norm": False})
    assert in_vllm(_cache_key, str(file)) == unfused
    assert in_vllm(_cache_key, "true") == in_vllm(_cache_key, True) == in_vllm(_cache_key, {})
    assert (
        len({unfused, in_vllm(_cache_key), in_vllm(_cache_key, True), in_vllm(_cache_key_of_another_version)})
        == 4
    )


def _key_with_the_variable(text, value):
    with mock.patch.dict(os.environ, TPFUSE=text):
        return _cache_key(value)


def _start_where_only_the_worker_has_the_variable():
    with mock.patch.dict(os.environ):
        return _start_worker(True, lambda: os.environ.update(TPFUSE="0"))


def test_the_variable_turns_it_off_whatever_the_flag_says_and_never_on(in_vllm):
    stock, ours = in_vllm(_cache_key), in_vllm(_cache_key, True)
    for text, value in [("0", True), (" False", {"overlap": True}), ("0", {"timeout": 5}), ("1", None)]:
        assert in_vllm(_key_with_the_variable, text, value) == stock
    for text in ("", "1", '{"fuse_norm": false}', "no such file"):
        assert in_vllm(_key_with_the_variable, text, True) == ours
    assert in_vllm(_start_where_only_the_worker_has_the_variable) == {}


def _options_that_reach_a_worker(value):
    from engine_plugin.engines.vllm._state import options_of

    return options_of(pickle.loads(pickle.dumps(_config(value)))).communicator_config().model_fields_set


def test_a_worker_can_tell_which_options_the_user_set(in_vllm):
    assert in_vllm(_options_that_reach_a_worker, True) == set()
    assert in_vllm(_options_that_reach_a_worker, {"multicast": True, "timeout_s": 60}) == {
        "multicast",
        "timeout_s",
    }


def _config_error(value):
    with pytest.raises(ValueError) as caught:
        _config(value)
    return str(caught.value)


def test_a_wrong_option_stops_the_config(in_vllm):
    assert "unknown key 'timeout'; the keys are timeout_s, " in in_vllm(_config_error, {"timeout": 5})


def _warnings_for_version(version):
    from vllm.config import VllmConfig

    with mock.patch("vllm.__version__", version):
        return _logged(lambda: VllmConfig(additional_config=_config(True).additional_config))[1]


def test_an_untested_version_gets_one_warning(in_vllm):
    assert in_vllm(_warnings_for_version, "0.35.0+cu129") == in_vllm(_warnings_for_version, "0.36.0") == []
    assert in_vllm(_warnings_for_version, "0.36.1") == [
        f"tpfuse {__version__} is tested with vLLM 0.35.0, 0.36.0, not with 0.36.1"
    ]


def _check_patch_points():
    from engine_plugin.engines.vllm._patch_points import check_patch_points

    return check_patch_points()


def test_the_installed_vllm_has_every_patch_point(in_vllm):
    assert in_vllm(_check_patch_points) == []


def _start_with_a_moved_patch_point(value):
    from vllm.distributed.parallel_state import GroupCoordinator

    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(GroupCoordinator, "graph_capture")
        return _logged(_start_worker, value)


def test_a_moved_patch_point_is_refused_or_leaves_vllm_stock(in_vllm):
    with pytest.raises(RuntimeError, match=r"GroupCoordinator\.graph_capture is missing.*on_incompatible"):
        in_vllm(_start_with_a_moved_patch_point, True)
    additional_config, (warning,) = in_vllm(_start_with_a_moved_patch_point, {"on_incompatible": "stock"})
    assert additional_config == {}
    assert "graph_capture is missing" in warning and "Running without tpfuse" in warning


def _start_with_a_check_that_raises():
    with mock.patch("vllm.platforms.current_platform.get_pass_manager_cls", return_value="gone:Manager"):
        return _logged(_start_worker, {"on_incompatible": "stock"})


def test_an_error_in_the_check_itself_leaves_vllm_stock(in_vllm):
    additional_config, (warning,) = in_vllm(_start_with_a_check_that_raises)
    assert additional_config == {}
    assert "No module named 'gone'" in warning and "Running without tpfuse" in warning


def _start_without_a_temporary_folder():
    from engine_plugin.engines.vllm import _entry

    with (
        mock.patch.dict(os.environ, TPFUSE_METRICS_DIR=""),
        mock.patch("tempfile.tempdir", "/no such folder"),
        mock.patch.object(_entry, "_register_collector", _entry._register_collector.__wrapped__),
    ):
        return _logged(lambda: "tpfuse" in _config(True).additional_config)


def test_no_folder_for_metrics_is_only_a_warning(in_vllm):
    is_on, (warning,) = in_vllm(_start_without_a_temporary_folder)
    assert is_on and "lack some of its metrics" in warning and "/no such folder" in warning


def _copied_to_rays_cores():
    from vllm.config import ParallelConfig
    from vllm.ray.ray_env import get_env_vars_to_copy

    from engine_plugin.engines.vllm._fetching import fetch_if_needed

    with mock.patch.dict(os.environ, VLLM_RAY_EXTRA_ENV_VARS_TO_COPY="MINE"):
        fetch_if_needed(ParallelConfig(data_parallel_backend="ray", distributed_executor_backend="mp"))
        return get_env_vars_to_copy()


def test_cores_that_are_rays_actors_get_the_folder_for_metrics(in_vllm):
    assert {"MINE", "TPFUSE_METRICS_DIR"} <= in_vllm(_copied_to_rays_cores)


def _start_with_a_new_parameter(name, value):
    function = pkgutil.resolve_name(name)
    owner, _, attribute = name.replace(":", ".").rpartition(".")
    signature = inspect.signature(function)

    def changed():
        raise AssertionError("never called")

    added = inspect.Parameter("added", inspect.Parameter.KEYWORD_ONLY)
    changed.__signature__ = signature.replace(parameters=[*signature.parameters.values(), added])
    with mock.patch(f"{owner}.{attribute}", changed):
        return _logged(_start_worker, value)


@pytest.mark.parametrize(
    "name",
    [
        "vllm.models.common.ops.fused_allreduce_rms_norm:fused_allreduce_rms_norm",
        "vllm.model_executor.layers.fused_moe:MoERunner.forward",
        "vllm.model_executor.layers.fused_moe:MoERunner._forward_impl",
        "vllm.distributed.device_communicators.cuda_communicator:CudaCommunicator.all_reduce",
        "vllm.v1.worker.gpu_worker:Worker.execute_model",
    ],
)
def test_a_changed_signature_is_refused_or_leaves_vllm_stock(in_vllm, name):
    with pytest.raises(RuntimeError, match=rf"{name} takes \(.*added\).*on_incompatible"):
        in_vllm(_start_with_a_new_parameter, name, True)
    additional_config, (warning,) = in_vllm(_start_with_a_new_parameter, name, {"on_incompatible": "stock"})
    assert additional_config == {}
    assert f"{name} takes" in warning and "Running without tpfuse" in warning


def _turned_off_after_vllm_sets_a_variable():
    from engine_plugin.distributed import _operator

    def init_device():
        os.environ["NCCL_NVLS_ENABLE"] = "0"

    with (
        mock.patch.dict(os.environ, NCCL_MNNVL_ENABLE="0"),
        mock.patch("engine_plugin.engines.vllm._worker.attach"),
    ):
        for name in ("NCCL_NVLS_ENABLE", _operator._RECORD):
            os.environ.pop(name, None)
        _start_worker(True, init_device)
        return _operator.turned_off()


def test_only_the_operators_nccl_variables_turn_paths_off(in_vllm):
    assert in_vllm(_turned_off_after_vllm_sets_a_variable) == {"NCCL_MNNVL_ENABLE"}


def _start_with_our_hook_replaced(value):
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    _config(True)
    with mock.patch.object(WorkerWrapperBase, "init_device", lambda self: self.worker.init_device()):
        return _start_worker(value)


def test_a_hook_that_another_plugin_replaced_is_refused_or_leaves_vllm_stock(in_vllm):
    with pytest.raises(RuntimeError, match="init_device did not run"):
        in_vllm(_start_with_our_hook_replaced, True)
    assert in_vllm(_start_with_our_hook_replaced, {"on_incompatible": "stock"}) == {}


def _fitted(batch_invariant, sleep, dbo):
    from engine_plugin.engines._options import EngineOptions
    from engine_plugin.engines.vllm._worker import fitted_options

    model = types.SimpleNamespace(enable_sleep_mode=sleep, enable_cumem_allocator=False)
    parallel = types.SimpleNamespace(use_ubatching=dbo, dbo_schedule="all-reduce-overlap")
    with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT=str(int(batch_invariant))):
        config = types.SimpleNamespace(model_config=model, parallel_config=parallel)
        options = fitted_options(config, EngineOptions(overlap=not dbo)).communicator_config()
    return options.deterministic, options.register_graph_buffers, options.tune_overlap


def _step_limit(executor):
    from engine_plugin.engines.vllm._worker import step_limit_s

    parallel = types.SimpleNamespace(distributed_executor_backend=executor)
    with mock.patch.dict(os.environ, VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS="77"):
        return step_limit_s(types.SimpleNamespace(parallel_config=parallel))


def test_a_step_has_a_limit_only_where_vllm_enforces_one(in_vllm):
    assert [in_vllm(_step_limit, executor) for executor in ("mp", "external_launcher")] == [77, None]


def test_the_engines_settings_decide_three_options(in_vllm):
    assert in_vllm(_fitted, False, False, False) == (False, True, False)
    assert in_vllm(_fitted, True, True, True) == (True, False, True)


def _overlap_flags(options, flags):
    """vLLM's three flags, the threshold that reaches the workers, and our line in the log."""
    from vllm.config import LoRAConfig, ParallelConfig, VllmConfig

    from engine_plugin.engines.vllm._state import options_of

    flags = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp", **flags}
    config, (line,) = _logged(
        lambda: VllmConfig(
            lora_config=LoRAConfig() if flags.pop("lora", False) else None,
            parallel_config=ParallelConfig(**flags),
            additional_config={"tpfuse": {"overlap": True, **options}},
        )
    )
    parallel = config.parallel_config
    thresholds = parallel.dbo_prefill_token_threshold, parallel.dbo_decode_token_threshold
    return (parallel.enable_dbo, *thresholds), options_of(config).overlap_min_tokens, line


def test_the_option_overlap_sets_vllms_flags_and_keeps_the_users_thresholds(in_vllm):
    never, line = 2**31 - 1, 'tpfuse: the option "overlap" sets --enable-dbo'
    own = {"dbo_prefill_token_threshold": 700, "dbo_decode_token_threshold": 96}
    assert in_vllm(_overlap_flags, {}, {}) == ((True, never, never), None, line)
    assert in_vllm(_overlap_flags, {}, own) == ((True, never, 96), 700, line)
    assert in_vllm(_overlap_flags, {"overlap_min_tokens": 900}, own)[1] == 900


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"pipeline_parallel_size": 2}, "dual batch overlap with pipeline parallelism"),
        ({"lora": True}, "dual batch overlap with LoRA"),
        ({"enable_expert_parallel": True}, "no data or expert parallelism"),
        ({"tensor_parallel_size": 1}, "only under tensor parallelism"),
    ],
)
def test_overlap_that_vllm_refuses_is_explained_and_leaves_its_flags_alone(in_vllm, flags, reason):
    settings, _, line = in_vllm(_overlap_flags, {}, flags)
    assert settings == (False, 512, 32)
    assert '"overlap" has no effect here' in line and reason in line


def _fusion_in_the_benchmarks_stock_arm(model):
    from vllm.engine.arg_utils import EngineArgs
    from vllm_shims import own_sms

    found = []
    for given in ({}, {"pass_config": {"fuse_allreduce_rms": False}}):
        arguments = EngineArgs(model, compilation_config=given)
        with mock.patch.object(own_sms, "HAS_FLASHINFER", True):
            own_sms.adjust(arguments)
        found.append(arguments.compilation_config.pass_config.fuse_allreduce_rms is True)
    return found


def test_the_benchmarks_stock_arm_has_flashinfers_fusion_unless_that_is_turned_off(in_vllm, tmp_path):
    assert in_vllm(_fusion_in_the_benchmarks_stock_arm, str(tmp_path)) == [True, False]
