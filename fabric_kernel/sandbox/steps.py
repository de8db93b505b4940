"""The named steps of a start, a move and an ending. The log times them, and fault tests strike at them."""

import enum


class SandboxStep(enum.StrEnum):
    CREATE_MACHINE = "create machine"
    START_AGENT = "start agent"
    START_KERNEL = "start kernel"

    SAVE_VARIABLES = "save variables"
    FETCH_VARIABLES = "fetch variables"
    SEND_VARIABLES = "send variables"
    LOAD_VARIABLES = "load variables"

    LAST_SNAPSHOT = "last snapshot"
    EXIT_KERNEL = "exit kernel"
    BRING_FILES_HOME = "bring files home"
    STOP_AGENT = "stop agent"
    RELEASE_MACHINE = "release machine"
