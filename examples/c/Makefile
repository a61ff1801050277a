LDLIBS = -lrdmacm -libverbs

all: server client

server client: %: %.c connection.h
	$(CC) $(CFLAGS) $< $(LDLIBS) -o $@
