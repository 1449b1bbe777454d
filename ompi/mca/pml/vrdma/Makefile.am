# The PML is part of the BTL's library, and is installed as a link to that.
plugin_files += \
    %D%/component.cpp \
    %D%/module.cpp \
    %D%/module.hpp \
    %D%/ompi.hpp \
    %D%/payload.cpp \
    %D%/payload.hpp \
    %D%/receive.cpp \
    %D%/request.cpp \
    %D%/request.hpp \
    %D%/selection.cpp \
    %D%/selection.hpp \
    %D%/send.cpp \
    %D%/waits.cpp \
    %D%/waits.hpp
