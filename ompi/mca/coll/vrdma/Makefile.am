# This component is part of the BTL's library too.
plugin_files += \
    %D%/component.cpp \
    %D%/ompi.hpp \
    %D%/reduction.cpp \
    %D%/reduction.hpp \
    %D%/request.cpp \
    %D%/request.hpp \
    %D%/staged_buffer.cpp \
    %D%/staged_buffer.hpp
