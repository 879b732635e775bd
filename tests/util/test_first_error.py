"""Finding the first real error in a build's output."""

from dsenv.util.first_error import first_error


def test_the_first_real_error_is_shown_and_not_the_symptom():
    log = """/usr/bin/ld: cannot find -laio: No such file or directory
        collect2: error: ld returned 1 exit status
        CUDAContext.h:6:10: fatal error: cusparse.h: No such file or directory
        other.h:1:1: error: a consequence
        RuntimeError: Error building extension 'cpu_adam'
        AttributeError: 'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'"""
    assert first_error(log) == "CUDAContext.h:6:10: fatal error: cusparse.h: No such file or directory"
