"""Faults in exporting a loaded model."""

from loadguard.catalogue.schema import Library, Patch, Target

LIBRARIES = (
    Library("open_clip_torch", "open_clip", "2.24.0", "4.3.0"),
    Library("onnxruntime", "onnxruntime", "1.19.2", "1.32.0"),
    Library("coremltools", "coremltools", "8.3.0", "9.0"),
    Library("numpy", "numpy", "1.26.4", "2.4.6"),
)

PATCHES = (
    # Not gated on onnxruntime: the file is often run on another machine than the one that exports it.
    Patch(
        "onnx-argmax",
        "open_clip exports an int64 ArgMax, which onnxruntime before 1.20 cannot run",
        {"open_clip_torch": ">=2.23"},
        (
            Target(
                "open_clip.transformer",
                "text_global_pool",
                "export.onnx_argmax:pool",
                ("x", "text", "pool_type"),
                plain=True,
            ),
        ),
    ),
    Patch(
        "coreml-trial-load",
        "loading a flexible-shape mlprogram can kill the process that has just converted it",
        {"coremltools": ">=7"},
        (
            Target(
                "coremltools.converters._converters_entry",
                "convert",
                "export.coreml_trial_load:convert",
                ("convert_to", "minimum_deployment_target", "skip_model_load"),
            ),
        ),
    ),
    Patch(
        "coreml-scalar-cast",
        "with numpy 2.4, coremltools cannot convert a model that computes with a tensor's size",
        {"coremltools": ">=8"},  # 7.2 does not run on numpy 2 at all
        (
            Target(
                "coremltools.converters.mil.frontend.torch.ops",
                "_cast",
                "export.coreml_scalar_cast:cast",
                ("context", "node", "dtype"),
            ),
        ),
        only_with={"numpy": ">=2.4"},
    ),
)
