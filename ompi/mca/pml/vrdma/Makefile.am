# The PML is part of the BTL's library, and is installed as a link to that.
plugin_files += \
    %D%/component.cpp \
    %D%/layouts.cpp \
    %D%/layouts.hpp \
    %D%/module.cpp \
    %D%/module.hpp \
    %D%/packing.cpp \
    %D%/packing.hpp \
    %D%/payload.cpp \
    %D%/payload.hpp \
    %D%/receive.cpp \
    %D%/request.cpp \
    %D%/request.hpp \
    %D%/selection.cpp \
    %D%/selection.hpp \
    %D%/send.cpp \
    %D%/stream_key.cpp \
    %D%/stream_key.hpp \
    %D%/timing/call.cpp \
    %D%/timing/call.hpp \
    %D%/timing/clocks.cpp \
    %D%/timing/clocks.hpp \
    %D%/timing/collectives.cpp \
    %D%/timing/messages.cpp \
    %D%/timing/timing.hpp \
    %D%/waits.cpp \
    %D%/waits.hpp

# The matching layer knows nothing of Open MPI, so the unit tests link it too.
transport_files += \
    %D%/matching/audit.cpp \
    %D%/matching/channel.cpp \
    %D%/matching/channel.hpp \
    %D%/matching/context.hpp \
    %D%/matching/contexts.hpp \
    %D%/matching/credits.cpp \
    %D%/matching/credits.hpp \
    %D%/matching/endings.cpp \
    %D%/matching/endpoint.hpp \
    %D%/matching/matcher.cpp \
    %D%/matching/matcher.hpp \
    %D%/matching/messages.hpp \
    %D%/matching/path_chooser.cpp \
    %D%/matching/path_chooser.hpp \
    %D%/matching/pending.cpp \
    %D%/matching/probes.cpp \
    %D%/matching/protocols.cpp \
    %D%/matching/protocols.hpp \
    %D%/matching/queues.cpp \
    %D%/matching/queues.hpp \
    %D%/matching/receiver.cpp \
    %D%/matching/receiver.hpp \
    %D%/matching/rendezvous.cpp \
    %D%/matching/rendezvous.hpp \
    %D%/matching/request.hpp \
    %D%/matching/sender.cpp \
    %D%/matching/sender.hpp \
    %D%/matching/spares.hpp \
    %D%/matching/table.hpp
