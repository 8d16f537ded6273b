using System.Buffers.Binary;
using System.Text;

namespace Draftline.Client.Tests;

/// <summary>Just enough of protobuf's encoding to talk to a server with no package.</summary>
internal sealed class WireMessage
{
    private const int Varint = 0, Delimited = 2, Fixed32 = 5;

    private readonly List<(int Field, int Kind, long Number, byte[] Bytes)> _fields = [];

    public static WireMessage Parse(byte[] bytes)
    {
        var message = new WireMessage();
        using var reader = new BinaryReader(new MemoryStream(bytes));
        while (reader.BaseStream.Position < bytes.Length)
        {
            var (field, kind) = Math.DivRem(reader.Read7BitEncodedInt(), 8);
            var number = kind == Fixed32 ? sizeof(float) : reader.Read7BitEncodedInt64();
            message._fields.Add((field, kind, number, kind == Varint ? [] : reader.ReadBytes((int)number)));
        }

        return message;
    }

    public byte[] ToBytes()
    {
        var bytes = new MemoryStream();
        using var writer = new BinaryWriter(bytes);
        foreach (var (field, kind, number, payload) in _fields)
        {
            writer.Write7BitEncodedInt((field * 8) + kind);
            if (kind != Fixed32)
            {
                writer.Write7BitEncodedInt64(number);
            }

            writer.Write(payload);
        }

        return bytes.ToArray();
    }

    public WireMessage With(int field, long? number) => number is { } n ? With(field, Varint, n, []) : this;

    public WireMessage With(int field, IEnumerable<int> numbers) =>
        numbers.Aggregate(this, (message, number) => message.With(field, number));

    public WireMessage With(int field, string text) => With(field, Encoding.UTF8.GetBytes(text));

    public WireMessage With(int field, WireMessage message) => With(field, message.ToBytes());

    public WireMessage WithFloat(int field, float value)
    {
        var bytes = new byte[sizeof(float)];
        BinaryPrimitives.WriteSingleLittleEndian(bytes, value);
        return With(field, Fixed32, 0, bytes);
    }

    public long? Long(int field) => _fields.Where(f => f.Field == field).Max(f => (long?)f.Number);

    public int? Int(int field) => (int?)Long(field);

    public string Text(int field) => Encoding.UTF8.GetString(Bytes(field));

    public byte[] Bytes(int field) => _fields.Find(f => f.Field == field).Bytes ?? [];

    public int[] Packed(int field)
    {
        List<int> numbers = [];
        using var reader = new BinaryReader(new MemoryStream(Bytes(field)));
        while (reader.BaseStream.Position < reader.BaseStream.Length)
        {
            numbers.Add((int)reader.Read7BitEncodedInt64());
        }

        return [.. numbers];
    }

    private WireMessage With(int field, byte[] bytes) => With(field, Delimited, bytes.Length, bytes);

    private WireMessage With(int field, int kind, long number, byte[] bytes)
    {
        _fields.Add((field, kind, number, bytes));
        return this;
    }
}
