"""Every reader of a driver, on what a real H100 printed."""

import io

import dsenv
from dsenv.cluster.survey import parse_answer
from dsenv.machine import readers
from dsenv.model.machine import Capability, Driver, Gpu
from dsenv.util import process
from tests.support.commands import SAMPLES, write

H100, DRIVER = Gpu("NVIDIA H100 80GB HBM3", Capability(9, 0)), Driver("580.178.04")


def said(name):
    return (SAMPLES / f"h100/{name}.txt").read_text()


def test_nvidia_smi_is_read(host):
    write(host / "bin/nvidia-smi", f"#!/bin/sh\ncat '{SAMPLES}/h100/query.txt'\n", executable=True)
    assert (dsenv.detect().gpus, dsenv.detect().driver) == ((H100,), DRIVER)


def test_its_refusal_of_a_field_leads_to_a_shorter_query():
    def ask(fields):
        if "mig" in fields:
            return process.ProcessResult(2, said("unknown-field"), "")
        return process.ProcessResult(0, said("query").rpartition(",")[0], "")

    assert readers.read_smi(ask, "", []) == readers.Reading(
        DRIVER.text, (readers.ReportedGpu(H100.name, H100.capability),)
    )


def test_a_node_is_read_with_nvidia_smi_and_from_the_drivers_files_alone(table):
    for answer in (said("survey"), said("survey").replace(said("query"), "")):
        node = parse_answer("n", answer, table)
        assert (node.machine.gpus, node.machine.driver, str(node.machine.glibc)) == ((H100,), DRIVER, "2.39")
        assert node.may_have_gpu


def test_the_doctor_reads_the_table():
    diagnosis = dsenv.doctor(io.BytesIO(said("nvidia-smi").encode()))
    assert diagnosis.known == {"driver": DRIVER.text, "GPU": "H100 (9.0)"} and not diagnosis.has_error
