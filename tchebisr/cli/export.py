"""`tchebisr export`."""

import argparse

from tchebisr.cli.options import add_model, add_output, check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_output(parser, "FILE.onnx")


def run(args: argparse.Namespace) -> int:
    from tchebisr.models import load
    from tchebisr.models.export import export_onnx

    check_output(args)
    model = load(args.model, args.scale)
    export_onnx(model, args.output)
    print(f"Wrote {args.output}: luma (N,1,h,w) in 0..1 to (N,1,{model.scale}h,{model.scale}w)")
    return 0
